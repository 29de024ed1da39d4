"""Logs in the layouts that training tools write, and as people save them."""

import bz2
import gzip
import json
import lzma
import re
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import example, given, settings, strategies as st
from tensorboardX import SummaryWriter
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.proto.tensor_pb2 import TensorProto

import losscast as lc
from losscast.fitting import tables

DIRECTORY = Path(__file__).parent / "data" / "logs"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())["read_log"]
STEPS = np.arange(1, 31) * 100
LR = np.round(1e-3 * (1 - STEPS / 4000), 8)
LOSS = np.round(2 + 30 / np.sqrt(STEPS), 4)
ROWS = list(zip(STEPS.tolist(), LR.tolist(), LOSS.tolist(), strict=True))


def format_rows(header, template, rows=ROWS):
    """Besides `s`, `r` and `l`: another loss `v`, the row `i`, the epoch `e` and its step `k`."""
    lines = [header] * bool(header)
    for s, r, loss in rows:
        epoch, index = divmod(s - 100, 1000)
        fields = {"v": round(loss + 0.5, 4), "i": s // 100, "e": epoch, "k": index + 100}
        lines.append(template.format(s=s, r=r, l=loss, f=s / 1000, **fields))
    return "\n".join(lines) + "\n"


CLEAN = format_rows("step,lr,loss", "{s},{r},{l}")
JSON_LINES = format_rows("", '{{"step": {s}, "lr": {r}, "loss": {l}}}')


@pytest.fixture
def save_file(tmp_path):
    def save(content, name="run.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def assert_clean(log, rtol=1e-14):
    for actual, expected in ((log.steps, STEPS), (log.lr, LR), (log.loss, LOSS)):
        np.testing.assert_allclose(actual, expected, rtol=rtol)


def assert_summary(log, expected):
    actual = log.steps.size, log.steps[0], log.steps[-1], log.loss[0], log.loss[-1], log.lr[-1]
    names = "row_count", "first_step", "last_step", "first_loss", "last_loss", "last_lr"
    for name, value in zip(names, actual, strict=True):
        assert value == pytest.approx(expected.get(name, 1e-3)), name


@pytest.mark.parametrize("name", EXPECTED)
def test_sample_file(name, monkeypatch):
    monkeypatch.chdir(DIRECTORY)
    expected = EXPECTED[name]
    arguments = expected.get("arguments", {})
    if name == "train_and_val_rows.csv":
        assert_summary(lc.read_log(name), expected["also_correct"])
        assert lc.read_log(name, run="val").loss[-1] == 3.3415
    elif "error_must_name" in expected:
        with pytest.raises(ValueError) as error:
            lc.read_log(name, **arguments)
        assert all(
            word in str(error.value).partition(": ")[2] for word in expected["error_must_name"]
        )
    else:
        assert_summary(lc.read_log(name, **arguments), expected)


def test_sample_errors_name_arguments_that_work(monkeypatch):
    monkeypatch.chdir(DIRECTORY)
    expected = EXPECTED["long_format.csv"]
    assert_summary(lc.read_log("step_resets_each_epoch.csv", steps_per_epoch=400), expected)
    assert_summary(lc.read_log("runs_by_schedule_column.csv", run="linear"), expected)
    run = EXPECTED["wandb_long_run_names.csv"]["error_must_name"][1]
    assert lc.read_log("wandb_long_run_names.csv", run=run, lr=1e-3).loss[-1] == 2.8415
    log = lc.read_log("nan_for_absent_val_loss.csv", loss="val_loss")
    assert log.steps[-1] == 1200 and np.isfinite(log.loss).all()


CONSOLE = {
    "nanoGPT": "iter {s}: loss {l}, time 12.30ms, lr {r}, mfu 30.00%",
    "Megatron": " [2025-01-06 03:27:07] iteration {s:8}/    3000 | consumed samples: {s} | elapsed "
    "time per iteration (ms): 47.8 | learning rate: {r:.6E} | global batch size:   512 | lm loss: "
    "{l:.6E} | loss scale: 1.0 | number of nan iterations:   0 |\n validation loss at iteration "
    "{s} | lm loss value: {v:.6E} | lm loss PPL: 2.0E+01 |",
    "torchtitan": "[rank0]:[titan] 2026-01-18 16:04:46,338 - root - INFO - \x1b[31mstep: {s:2}  "
    "\x1b[32mloss: {l:7.4f}  memory:  9.46GiB(64.99%)  tps: 7,282  lr: {r}\x1b[39m\n"
    "[rank1]:[titan] INFO - step: {s:2}  loss: {l:7.4f}  tps: 7,{k}\n"
    "[rank0]:[titan] INFO - validate step: {s}  loss: {v}\nDumping traces at step {s}",
    "llm.c": "step {s:4}/3000 | loss {l} (+nanz)| norm 1.1 (+0.2z)| lr {r:.4e}\nval loss {v}",
    "modded": "step:{s}/3000 train_loss:{l} lr:{r} step_avg:nanms\nstep:{s}/3000 val_loss:{v}",
    "DeepSpeed": "[INFO] [logging.py:96:log_dist] step={s}, skipped=0, lr=[{r}, {r}], loss={l}",
    "fairseq": "epoch 001: {i} / 9000 loss={l}, ppl=9.1, num_updates={s}, lr={r}, loss_scale=8",
    "epoch fraction": "Epoch: [{e}][{k}/1000]\tTime 0.3 (0.4)\tLoss {l} ({v})\tLR {r}",
    "epoch and step": "Epoch {e}/3, Step [{k}/1000], Loss: {l}, Learning Rate: {r}",
    "mmengine": "INFO - Iter(train) [{s:5}/3000]  base_lr: 0.1 lr: {r}  eta: 0:10:03  loss: {l}\n"
    "INFO - Iter(val) [{s:5}/3000]  loss: {v}",
    "Trainer": " 10%|##   | {s}/3000 [00:05<2:37:02, 5.42s/it]\r{{'loss': {l}, 'grad_norm': 0.5, "
    "'learning_rate': {r}, 'epoch': {f}}}\n 100%|###| 8/8 [00:01<00:00]\r{{'eval_loss': {v}}}",
    "bare fraction": "10:00:00 INFO [{s}/3000] loss={l} lr={r}",
    "one pair a line": "[step={s}/3000,epoch=0]\n  optim/lr={r}\n  train/CrossEntropyLoss={l}",
    "quoted values": "{{'loss': '{l}', 'learning_rate': '{r}', 'step': '{s}'}}",
    "logfmt": "split=train step={s} loss={l} lr={r}\nsplit=val step={s} loss={v}",
    "prefixed JSON": 'INFO {{"step": {s}, "loss": {l}, "lr": {r}}}',
    "tensors": "Step {s:,} - loss: tensor({l}, device='cuda:0') - lr: {r}",
}


@pytest.mark.parametrize("name", CONSOLE)
def test_console_output(save_file, name):
    banner = "Training for 3000 steps\nlearning_rate = 0.5\nnumber of parameters: 12.3M"
    assert_clean(lc.read_log(save_file(format_rows(banner, CONSOLE[name]) + "Done in 5 s\n")))


def test_console_output_with_rare_evaluations(save_file):
    text = format_rows("", CONSOLE["nanoGPT"]) + "step 3000: train loss 2.6, val loss 2.7\n"
    assert_clean(lc.read_log(save_file(text)))
    log = lc.read_log(save_file(text), loss="val loss")
    assert (log.steps, log.lr, log.loss) == (3000, LR[-1], 2.7)


def test_console_output_that_diverges(save_file):
    text = format_rows("", "step {s} loss {l} lr {r}") + "step 3100 loss nan lr 0.0002\n"
    log = lc.read_log(save_file(text))
    assert log.steps[-1] == 3100 and np.isnan(log.loss[-1]) and log.lr[-1] == 2e-4


def format_csv(rows, header="step,lr,loss", template="{s},{r},{l}"):
    return format_rows(header, template, rows)


TABLES = {
    "rates by step": format_rows("tokens/step,ms/step,it,lr,loss", "4096,{i},{s},{r},{l}"),
    "batch size": format_rows("batch,update,lr,loss", "32,{s},{r},{l}"),
    "counter that resets": format_rows("epoch,step,iter,lr,loss", "{e},{k},{s},{r},{l}"),
    "epoch and global step": format_rows("epoch,step,lr,loss", "{e},{s},{r},{l}"),
    "validation first": format_rows("step,phase,lr,loss", "{s},Eval,,{v}\n{s},Train,{r},{l}"),
    "validation between": format_rows("step,mode,lr,loss", "{s},train,{r},{l}\n{s}.5,test,1,{v}"),
    "validation without lr": format_rows("step,lr,loss", "{s},{r},{l}\n{s},,{v}"),
    "parameter groups": format_rows(
        "lr-SGD/pg1,lr-SGD/pg2,lr-SGD/pg1-weight_decay,step,loss", "{r},{r},0.1,{s},{l}"
    ),
    "lr list": format_rows("step,lr,loss", '{s},"[{r}, {r}]",{l}'),
    "long by metric": format_rows("key,value,step", "loss,{l},{s}\nacc,1,{s}\nlr,{r},{s}"),
    "wandb counters": format_rows(
        "Step,a - _step,a - train/global_step,a - loss,a - lr", "{i},{i},{s},{l},{r}"
    ),
    "comments": CLEAN.replace("\n500,", "\n# step 400, saved\nResuming at 400\n#450,1,1\n500,"),
    "units and fence": "```csv\n" + CLEAN.replace("loss\n", "loss\ncount,,nats\n") + "```\n",
    "markdown": format_rows("| step | lr | loss |\n|---|---|---|", "| {s} | {r} | {l} |"),
    "classic Mac newlines": CLEAN.replace("\n", "\r"),
    "halves swapped": format_csv(ROWS[15:] + ROWS[:15]),
    "late row": format_csv(ROWS[:5] + ROWS[6:12] + ROWS[5:6] + ROWS[12:]),
    "restart from scratch": format_csv([(s, r, x + 0.1) for s, r, x in ROWS[:9]] + ROWS),
    "restart at other steps": format_csv(
        ROWS[:10] + [(s - 30, r, 9.0) for s, r, _ in ROWS[10:20]][1:] + ROWS[10:]
    ),
    "restart with a job id": format_csv(ROWS[:20], "job,step,lr,loss", "7,{s},{r},{l}")
    + format_csv(ROWS[17:], "", "8,{s},{r},{l}"),
    "restart with a new column": format_csv(ROWS[:20])
    + format_csv(ROWS[17:], "loss;time;step;lr", "{l};1;{s};{r}"),
    "header after a truncated row": format_csv(ROWS[:20]) + "2100,0.0" + format_csv(ROWS[20:]),
    "record after a truncated one": JSON_LINES.replace('{"step": 900', '{"step": 9{"step": 900'),
    "commented JSON Lines": "# run 3\n" + JSON_LINES.replace("}\n", "}\n# saved\n", 1),
}


@pytest.mark.parametrize("name", TABLES)
def test_table_layout(save_file, name):
    assert_clean(lc.read_log(save_file(TABLES[name])))


@pytest.mark.parametrize(
    ("text", "run"),
    [
        (format_rows("seed,step,lr,loss", "1,{s},{r},{l}\n2,{s},{r},{v}"), "1"),
        (format_rows("step,lr,loss,opt", "{s},{r},{v},b") + format_rows("", "{s},{r},{l},a"), "a"),
        (format_rows("step,lr,loss,wd", "{s}.5,1,{v},0.1") + format_rows("", "{s},{r},{l},0"), "0"),
        (format_rows("", "arm=a step={s} lr={r} loss={l}\narm=b step={s} lr=1 loss={v}"), "a"),
        (format_rows("step,lr,loss,is_eval", "{s},{r},{l},False\n{s},{r},{v},True"), "False"),
        (format_rows("run,step,tag,value", "a,{s},loss,{l}\na,{s},lr,{r}\nb,{s},loss,{v}"), "a"),
        (
            format_rows(
                "opt,seed,step,lr,loss",
                "a,0,{s},1,{v}\na,1,{s},{r},{l}\nb,0,{s},1,{v}1\nb,1,{s},1,{v}2",
            ),
            "opt=a,seed=1",
        ),
    ],
)
def test_error_lists_a_run_that_can_be_selected(save_file, text, run):
    with pytest.raises(ValueError, match=f"several runs.*{re.escape(repr(run))}.*`run`"):
        lc.read_log(save_file(text))
    assert_clean(lc.read_log(save_file(text), run=run))


def test_error_lists_every_run_in_full(save_file):
    runs = [f"{'long_' * 30}{index}" for index in range(20)]
    header = "Step," + ",".join(f"{run} - loss" for run in runs)
    with pytest.raises(ValueError) as error:
        lc.read_log(save_file(format_rows(header, "{s}" + ",{l}" * 20)), lr=0.1)
    assert all(repr(run) in str(error.value) for run in runs)


@pytest.mark.parametrize(
    ("text", "message", "arguments"),
    [
        (format_rows("epoch,step,lr,loss", "{e},{k},{r},{l}"), "resets in each 'epoch'", 1000),
        (format_rows("epoch,lr,loss", "{f},{r},{l}"), "`steps_per_epoch`", 1000),
        (format_rows("", "{{'loss': {l}, 'lr': {r}, 'epoch': {f}}}"), "`steps_per_epoch`", 1000),
        (format_rows("step,lr,loss", "{k},{r},{l}"), "counter resets", None),
        (format_rows("step,lr,loss", "{s},{r},{l}\n{s},{r},{v}"), "no column labels", None),
        (CLEAN + format_rows("step,lr,loss", "{s},{r},{v}"), "several runs", None),
    ],
)
def test_ambiguous_steps_raise(save_file, text, message, arguments):
    with pytest.raises(ValueError, match=message):
        lc.read_log(save_file(text))
    if arguments is not None:
        assert_clean(lc.read_log(save_file(text), steps_per_epoch=arguments))


def test_epochs_that_log_every_step_are_joined(save_file):
    text = "".join(f"{i // 4},{i % 4},0.1,{9 - i / 2}\n" for i in range(11))
    assert lc.read_log(save_file("epoch,step,lr,loss\n" + text)).steps.tolist() == list(range(11))


@pytest.mark.parametrize("header", ["Step,a - lr,a - loss", "_step,lr,loss"])
def test_logger_calls_are_not_taken_for_updates(save_file, header):
    path, counter = save_file(format_rows(header, "{i},{r},{l}")), header.partition(",")[0]
    with pytest.raises(ValueError, match=f"calls of the logger.*`step_column` as '{counter}'"):
        lc.read_log(path)
    assert lc.read_log(path, step_column=counter).steps[-1] == 30


@pytest.mark.parametrize(
    "template",
    ["{s},{l},{r:.3e}", "{s},{l},{r:.6f}", "{r},{l},{s}", "step {s} loss {l} lr {r:.3e}"],
)
def test_last_row_truncated_at_every_character(save_file, template):
    header = ",".join(
        {"s": "step", "l": "loss", "r": "lr"}[x] for x in re.findall(r"{(\w)", template)
    )
    text = format_rows(header * ("," in template), template)
    for end in range(text.rindex("\n", 0, -1), len(text)):
        log = lc.read_log(save_file(text[:end]))
        size = log.steps.size
        assert size == 30 if end == len(text) - 1 else size in (29, 30)
        np.testing.assert_array_equal([log.steps, log.loss], [STEPS[:size], LOSS[:size]])
        assert log.lr[-1] == LR[size - 1], text[:end][-40:]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 10**5), min_size=3, max_size=200, unique=True), st.integers(0, 99))
@example([0, 101, 1000, 1010, 10000], 0)
def test_distinct_steps_survive_sorting_as_text_and_shuffling(steps, seed):
    shuffled = np.random.default_rng(seed).permutation(steps + list(range(-20, 0))) + 20
    for order in (np.array(sorted(steps, key=str)), np.sort(steps)[::-1], shuffled):
        log = lc.Log(order, 0.1, 1.0 + order)
        np.testing.assert_array_equal([log.steps, log.loss - 1], [np.sort(order)] * 2)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(4, 40)), min_size=1, max_size=6))
def test_restarts_match_a_replay(attempts):
    history, steps = [], []
    for lost, length in attempts:
        del history[max(len(history) - lost, 0) :]
        for _ in range(length):
            history.append(len(steps))
            steps.append(10 * len(history))
    assert lc.Log(steps, 0.1, np.arange(len(steps))).loss.tolist() == history


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", zstandard.compress),
    ],
)
def test_compressed_file(save_file, suffix, compress):
    log = lc.read_log(save_file(compress(JSON_LINES.encode()), f"run.jsonl.{suffix}"))
    assert_clean(log)
    assert log.name == "run"
    with pytest.raises(ValueError, match="decompressed"):
        lc.read_log(save_file(CLEAN, f"run.csv.{suffix}"))


def test_zip_file_and_size_limit(tmp_path, save_file, monkeypatch):
    with zipfile.ZipFile(tmp_path / "run.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("run.csv", CLEAN + "\n" * 5000)
    assert_clean(lc.read_log(tmp_path / "run.zip"))
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 4096)
    for path in (tmp_path / "run.zip", save_file(CLEAN * 10)):
        with pytest.raises(ValueError, match="the limit"):
            lc.read_log(path)


def test_event_files_of_a_resumed_run(tmp_path):
    for suffix, rows in {"1": [*ROWS[:18], (1900, 1.0, 9.0)], "2": ROWS[15:]}.items():
        with SummaryWriter(str(tmp_path), filename_suffix=suffix) as writer:
            writer.add_text("config", "text")
            for step, lr, loss in rows:
                writer.add_scalar("Loss/train", loss, step)
                writer.add_scalar("accuracy", 0.5, step)
                tensor = TensorProto(dtype="DT_FLOAT", tensor_content=np.float32(lr).tobytes())
                summary = Summary(value=[Summary.Value(tag="learning_rate", tensor=tensor)])
                writer.file_writer.add_summary(summary, step)
    assert_clean(lc.read_log(tmp_path), rtol=1e-7)
    last = max(tmp_path.iterdir())
    last.write_bytes(last.read_bytes()[:-10])
    assert lc.read_log(last).lr[-1] == pytest.approx(LR[-2])


def test_files_of_a_resumed_run_are_joined(save_file):
    first, second = save_file(format_csv(ROWS[:20]), "a"), save_file(format_csv(ROWS[17:]), "b")
    assert_clean(lc.read_log([first, second]))
    assert lc.read_log(second).is_resumed and lc.read_log(second).schedule(100) == LR[17]


def test_averaging_trainers_are_recognized(save_file):
    assert lc.read_log(DIRECTORY / "trainer_state_window_mean.json").averaged
    for name, template in CONSOLE.items():
        log = lc.read_log(save_file(format_rows("", template)))
        assert log.averaged == (name in ("Trainer", "Megatron"))
    path = save_file(format_rows("", CONSOLE["Trainer"]))
    assert not lc.read_log(path, loss="eval_loss").averaged
    assert not lc.read_log(path, averaged=False).averaged


@pytest.mark.parametrize("unit", ["a ", "(", "1,", " ", "step 1 ", '{"a', "step,loss\n", "\n"])
def test_repetitive_text_takes_linear_time(save_file, unit):
    start = time.process_time()
    with pytest.raises(ValueError):
        lc.read_log(save_file("step 1 loss 2 " * (unit != '{"a') + unit * 50_000))
    assert time.process_time() - start < 3
