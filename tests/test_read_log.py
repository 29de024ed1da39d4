import json

import numpy as np
import optax
import pytest

import losscast as lc

STEPS = np.arange(1, 31) * 100
LR = np.round(1e-3 * (1 - STEPS / 4000), 8)
LOSS = np.round(2 + 30 / np.sqrt(STEPS), 4)
ROWS = list(zip(STEPS.tolist(), LR.tolist(), LOSS.tolist(), strict=True))


def format_rows(header, row, rows=ROWS):
    body = "".join(row.format(s=s, r=r, l=loss) + "\n" for s, r, loss in rows)
    return header + "\n" + body if header else body


CLEAN = format_rows("step,lr,loss", "{s},{r},{l}")
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
ABANDONED = [(s + 50 * (s > 1500), r, 9.0) for s, r, _ in ROWS[10:20]]
HISTORY = [{"epoch": s / 1e3, "learning_rate": r, "loss": x, "step": s} for s, r, x in ROWS]
HISTORY += [{"eval_loss": 2.75, "step": 3000}, {"train_loss": 3.0, "step": 3000}]
FILES = {
    "clean": CLEAN,
    "tsv": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "case and order": format_rows(
        "Train Loss, Epoch, LearningRate, Global_Step", "{l}, 1, {r}, {s}"
    ),
    "index column": format_rows(",step,lr,loss", "7,{s},{r},{l}"),
    "decimal commas": SEMICOLONS,
    "grouped thousands": SEMICOLONS.replace("\n1000;", "\n1.000;").replace("\n2000;", "\n2 000;"),
    "quoted thousands": CLEAN.replace("\n1000,", '\n"1,000",'),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n500,", "\n\n,,\n500,") + "\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "title": 'Loss by step; run "3\nExported 4 May, by Zoë,\n\n' + CLEAN,
    "commented header": "# " + CLEAN,
    "separate rows": format_rows("step,lr,loss", "{s},{r},\n{s},,{l}"),
    "separate rows with NaN": format_rows("step,lr,loss", "{s},nan,{l}\n{s},{r},nan"),
    "restart": format_rows("step,lr,loss", "{s},{r},{l}", ROWS[:10] + ABANDONED + ROWS[10:]),
    "restart with a header": format_rows("step,lr,loss", "{s},{r},{l}", ROWS[:20]) + CLEAN,
    "newest first": format_rows("step,lr,loss", "{s},{r},{l}", ROWS[::-1]),
    "wandb": format_rows(
        '"Step","lr-3 - train/loss","lr-3 - train/loss__MIN","lr-3 - train/loss__MAX",'
        '"lr-3 - train/learning_rate","lr-3 - train/learning_rate__MIN"',
        '"{s}","{l}","0","9","{r}","0"',
    ),
    "wandb history": format_rows(
        "_step,train/global_step,train/loss,loss_scale,lr", "1,{s},{l},8,{r}"
    ),
    "tags": format_rows("step,tag,value", "{s},Loss/train,{l}\n{s},lr-Adam,{r}"),
    "json lines": format_rows("", '{{"step": {s}, "lr": {r}}}\n\n{{"step": {s}, "loss": {l}}}'),
    "nested, cut short": format_rows("", '{{"iter": {s}, "train": {{"lr": {r}, "loss": {l}}}}}')
    + '{"i',
    "trainer state": json.dumps({"global_step": 3000, "log_history": HISTORY}, indent=2),
    "json columns": json.dumps({"step": STEPS.tolist(), "lr": LR.tolist(), "loss": LOSS.tolist()}),
}


@pytest.fixture
def save_file(tmp_path):
    def save(text, name="run.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def assert_clean(log):
    for actual, expected in ((log.steps, STEPS), (log.lr, LR), (log.loss, LOSS)):
        np.testing.assert_allclose(actual, expected, rtol=1e-14)


@pytest.mark.parametrize("layout", FILES)
def test_every_layout_gives_the_same_log(save_file, layout):
    assert_clean(lc.read_log(save_file(FILES[layout])))


def test_tensorboard_loss_and_lr_exports_are_joined(save_file):
    loss = save_file(format_rows("Wall time,Step,Value", "1.7e9,{s},{l}"), "loss.csv")
    lr = save_file(format_rows("Wall time,Step,Value", "1.7e9,{s},{r}"), "lr.csv")
    with pytest.raises(ValueError, match=r"no lr column.*Give `lr`"):
        lc.read_log(loss)
    assert_clean(lc.read_log(loss, lr=lr))
    assert_clean(lc.read_log(loss, lr=str(lr)))
    assert_clean(lc.read_log(loss, lr=optax.linear_schedule(1e-3, 0, 4000)))
    assert (lc.read_log(loss, lr=0.5).lr == 0.5).all()


def test_arguments_resolve_ambiguous_columns(save_file):
    path = save_file(format_rows("tick,lr,lr_head,train_loss,val_loss", "{s},{r},1,{l},1"))
    with pytest.raises(ValueError, match="`step_column`"):
        lc.read_log(path)
    with pytest.raises(ValueError, match=r"2 loss columns: 'train_loss', 'val_loss'.*`loss`"):
        lc.read_log(path, step_column="tick")
    with pytest.raises(ValueError, match=r"2 lr columns.*`lr`"):
        lc.read_log(path, step_column="tick", loss="train_loss")
    assert_clean(lc.read_log(path, step_column="tick", loss="Train Loss", lr="lr"))
    assert lc.read_log(save_file(FILES["trainer state"]), loss="eval_loss").loss.tolist() == [2.75]


def test_files_of_several_runs(save_file):
    path = save_file(format_rows("run,step,lr,loss", "a,{s},{r},{l}\nb,{s},1,1"))
    with pytest.raises(ValueError, match=r"several runs: 'a', 'b'.*`run`"):
        lc.read_log(path)
    assert_clean(lc.read_log(path, run="a"))
    wide = save_file(format_rows("Step,a - loss,b - loss,a - lr,b - lr", "{s},{l},1,{r},1"))
    assert_clean(lc.read_log(wide, loss="a - loss"))


def test_a_rate_logged_more_often_than_the_loss_is_kept(save_file):
    log = lc.read_log(save_file("step,lr,loss\n5,0.8,\n10,0.2,3\n20,,2\n30,0.4,1\n"))
    np.testing.assert_allclose(log.lr, [0.2, 0.3, 0.4])
    np.testing.assert_allclose(log.schedule(np.array([2.5, 5])), [0.4, 0.8])


@pytest.mark.parametrize(
    "text", [CLEAN + "3100,nan,NaN\n", FILES["json lines"] + '{"step": 3100, "loss": NaN}']
)
def test_nan_loss_row_is_kept(save_file, text):
    log = lc.read_log(save_file(text))
    assert log.steps[-1] == 3100 and np.isnan(log.loss[-1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("step,lr,loss\n", "empty"),
        ('{"log_history": []}', "empty"),
        ("step,lr,loss\n1,0.1,\n", "'loss' is empty"),
        ("1,0.1,3\n2,0.1,2\n", "No header"),
        ("step,lr,accuracy\n1,0.1,3\n", "no loss column"),
        (CLEAN + "3100,0.1,oops\n", "'loss' holds 'oops'"),
        (CLEAN.replace(".", ","), "more cells than the header"),
        ("step;lr;loss\n1;1e-3;2,500\n", "decimal mark or may group"),
        ("step;lr;loss\n1;0.1;2,5\n", "two decimal marks"),
        ("step,lr,loss\n1,-0.1,2\n", "`lr` must be"),
        ('{"step": 1}\n{"step": 2,}', "Line 2"),
        (CLEAN.encode("utf-16").decode("latin-1"), "UTF-8"),
    ],
)
def test_error_names_the_file_and_the_cause(save_file, text, message):
    with pytest.raises(ValueError, match=f"run.txt.*{message}"):
        lc.read_log(save_file(text))


def test_missing_file_raises(tmp_path):
    with pytest.raises(ValueError, match="no such file"):
        lc.read_log(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [], []), "empty"),
        (([1, 2], [0.1], [1, 1]), "`lr` must have a value for each"),
        (([1, 2], 0.1, [1]), "`loss` must have a value for each"),
        (([-1, 2], 0.1, [1, 1]), "`steps` must be"),
        (([1, 2], [0.1, np.nan], [1, 1]), "`lr` must be"),
        (([1, 2e6], lambda step: 0.1, [1, 1]), "from_function"),
    ],
)
def test_invalid_log_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        lc.Log(*arguments)
