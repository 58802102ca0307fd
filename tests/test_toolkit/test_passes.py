"""`train.passes`, and lists of data, on the command line, in plans and in campaigns."""

import pytest

from conf.compose import compose
from conf.errors import InputError
from conf.schema import Config
from tests.support.campaigns import Trial
from tests.support.data import Workspace, save_rows
from tests.support.launches import stand_in
from toolkit import launch
from toolkit.inputs.check import check_inputs
from toolkit.lifecycle.sweep import expand
from toolkit.planning.command import plan_for


@pytest.fixture
def files(tmp_path):
    """Files of 10, 4 and 50 rows."""
    row = {"prompt": "a", "completion": "aa", "answer": "1"}
    return [str(save_rows(tmp_path / f"{n}.jsonl", [row] * n)) for n in (10, 4, 50)]


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"train__passes": 1}, 16),
        ({"train__passes": 1e-9}, 1),
        ({"train__passes": 3, "data__weights": [1, 9, 0]}, 11),
        ({"train__passes": 2.2, "data__weights": [0, 0, 1], "train__batch_size": 10}, 11),
        ({"train__passes": 1, "train__oversample": 2, "reward__fn": "letters"}, 8),
    ],
)
def test_passes_become_the_steps_that_draw_so_many_rows(tmp_path, files, keys, steps):
    algorithm = "grpo" if "reward__fn" in keys else "sft"
    keys = {"data__path": files, "train__batch_size": 4, **keys}
    checked = check_inputs(Workspace(tmp_path).config(algorithm, **keys))
    assert (checked.config.train.steps, checked.config.train.passes) == (steps, None)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ("data.max_prompt_tokens=2 data.too_long=drop", 5),
        ("data.max_prompt_tokens=2 data.too_long=drop workload.prompt_tokens=2", 5),
        ("models.actor.path=smollm2-135m", 6),
        ("data.path=synthetic workload.prompt_tokens=2", 512),
    ],
)
def test_a_plan_counts_the_rows_too(tmp_path, keys, steps):
    path = save_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}] * 10 + [{"prompt": "abc"}] * 2)
    common = f"data.path={path} reward.fn=letters train.passes=2 train.batch_size=4 algorithm=grpo"
    quick = "profile=datasheet plan=heuristic generation.max_new_tokens=4"
    assert plan_for(compose(f"{common} {quick} {keys}".split())).summary()["steps"] == steps


def test_the_command_lines_length_overrides_a_files_and_two_lengths_are_refused(tmp_path):
    def length(in_file, *keys):
        (tmp_path / "own.yaml").write_text(f"defaults: [config, _self_]\ntrain: {in_file}")
        return check_inputs(compose(["algorithm=sft", *keys], [tmp_path], "own")).config.train.steps

    assert length("{passes: 2}", "train.steps=100") == 100
    assert length("{steps: 7}", "train.passes=2") == 8
    for given in (["{steps: 7, passes: 2}"], ["{}", "train.passes=2", "train.steps=100"]):
        with pytest.raises(InputError, match="both set the run's length"):
            length(*given)


@pytest.mark.soak
def test_the_same_passes_have_finished_and_more_extend_the_run(tmp_path, files, capsys):
    keys = [*stand_in(tmp_path, "finish"), f"data.path={files[0]}", "reward.fn=letters"]
    for passes, said in [(1, "step 3 of 3"), (1, "has finished 3"), (2, "train.steps: 3 -> 5")]:
        assert launch.main([*keys, f"run_dir={tmp_path}/run", f"train.passes={passes}"]) == 0
        assert said in capsys.readouterr().out


@pytest.mark.soak
def test_each_cell_of_a_campaign_has_the_steps_of_its_own_data(tmp_path, files):
    trial = Trial(tmp_path)
    trial.base.remove("train.steps=3")
    grid = {"data.path": [files[:2], files[1]], "train.passes": [2, 4]}
    # The demo's file sets train.steps.
    assert trial.write(grid).run("--config-name=demo") == 0
    stored = [Config.load(trial.path / each / "config.yaml") for each in trial.column("folder")]
    cells = [(each.data.path, each.train.steps) for each in stored]
    assert cells == [(files[:2], 7), (files[:2], 14), (files[1], 2), (files[1], 4)]
    assert trial.run("--config-name=demo") == 0 and trial.starts() == [1] * 4


@pytest.mark.parametrize(
    ("value", "paths"),
    [
        ("[~/é 1.csv, hf:o/n@v2:c:train]", [["~/é 1.csv", "hf:o/n@v2:c:train"]]),
        ("[a.csv,hf:o/n:test],c.csv", [["a.csv", "hf:o/n:test"], "c.csv"]),
        ("[a.csv,b.csv],hf:o/n:test", [["a.csv", "b.csv"], "hf:o/n:test"]),
        ("hf:o/n:train,hf:o/m:train", ["hf:o/n:train", "hf:o/m:train"]),
    ],
)
def test_a_sweep_takes_a_list_for_one_value(value, paths):
    assert [compose(each).data.path for each in expand([f"data.path={value}"])] == paths
