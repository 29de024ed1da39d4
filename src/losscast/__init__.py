"""Predict SGD's loss curve without training."""

from . import dmft as dmft, resolvent as resolvent, volterra as volterra
from ._core.compilation_cache import enable_compilation_cache as enable_compilation_cache
from ._core.curve import Curve as Curve, Status as Status
from ._core.steps import log_steps as log_steps
from ._predict import predict as predict
from .fitting.fit import CurveFit as CurveFit
from .fitting.fit_curves import fit_curves as fit_curves
from .fitting.log import Log as Log
from .fitting.reading import read_log as read_log
from .nonlinear.solver import MomentClosure as MomentClosure
from .optimizers import schedules as schedules
from .optimizers.adaptive import Adam as Adam, Lion as Lion, SignSGD as SignSGD
from .optimizers.langevin import Langevin as Langevin
from .optimizers.preconditioned import Preconditioned as Preconditioned
from .optimizers.rules import (
    SGD as SGD,
    Averaged as Averaged,
    Dana as Dana,
    GradientFlow as GradientFlow,
    Optimizer as Optimizer,
)
from .problems.dataset import Dataset as Dataset
from .problems.least_squares import LeastSquares as LeastSquares
from .problems.spectrum import Spectrum as Spectrum, isotropic as isotropic, power_law as power_law
from .problems.teacher_student import TeacherStudent as TeacherStudent
from .problems.teacher_student_curve import TeacherStudentCurve as TeacherStudentCurve
from .scaling.exponents import (
    Exponents as Exponents,
    estimate_exponents as estimate_exponents,
    from_source_capacity as from_source_capacity,
    to_source_capacity as to_source_capacity,
)
from .scaling.frontier import Frontier as Frontier, compute_optimal as compute_optimal
from .scaling.loss_terms import LossTerms as LossTerms, loss_terms as loss_terms
from .scaling.phases import Phase as Phase, phase as phase
from .simulation.simulate import simulate as simulate
from .sweeps.sweep import sweep as sweep
from .tuning.comparison import Comparison as Comparison, compare_optimizers as compare_optimizers
from .tuning.critical_batch import CriticalBatch as CriticalBatch, critical_batch as critical_batch
from .tuning.cross_validation import gcv_curve as gcv_curve, gcv_risk as gcv_risk
from .tuning.optimal_schedule import (
    OptimalSchedule as OptimalSchedule,
    optimal_schedule as optimal_schedule,
)
from .tuning.regularization import (
    BestRidge as BestRidge,
    BestStop as BestStop,
    best_ridge as best_ridge,
    best_stop as best_stop,
)
from .tuning.ridge import RidgeRisk as RidgeRisk, ridge_risk as ridge_risk
from .tuning.sensitivities import Sensitivities as Sensitivities, sensitivities as sensitivities
from .tuning.tune import Tuned as Tuned, tune as tune
from .volterra.solver import Volterra as Volterra
from .volterra.stability import max_stable_lr as max_stable_lr
