"""A file or a key is used as it was typed, or refused in a line."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.compose import compose
from conf.errors import InputError
from conf.schema import KEYS
from toolkit import launch


@pytest.fixture
def folder(tmp_path):
    def write(**files):
        for name, text in files.items():
            path = tmp_path / re.sub(r"_(ya?ml)$", r".\1", name).replace("__", "/")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path

    return write


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        compose(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("config.yaml", "defaults: [config, {override algorithm: grpo}, _self_]"),
        ("config.yml", "algorithm: grpo"),
        ("mine.yml", "defaults: [{algorithm: grpo}]"),
        ("mine.yaml", "\ufeffalgorithm: grpo\r"),
    ],
)
def test_the_named_config_file_is_used(tmp_path, name, start):
    (tmp_path / name).write_text(f"{start}\ntrain: {{steps: 7}}\n")
    config = compose(["seed=3"], [tmp_path], name.partition(".")[0])
    assert (config.algorithm["name"], config.train.steps, config.seed) == ("grpo", 7, 3)
    assert config.generation.samples_per_prompt == 8


def test_a_file_with_no_defaults_starts_from_the_built_in_config(folder):
    assert compose([], [folder(mine_yaml="seed: 4")], "mine") == compose(["seed=4"])


def test_a_config_yaml_adds_to_the_sites_and_lies_under_a_named_file(folder, monkeypatch):
    files = {"site__config_yaml": "seed: 1\ntrain: {steps: 2, epochs: 3}"}
    own = folder(**files, config_yaml="train: {steps: 5}", mine_yaml="seed: 9")
    monkeypatch.setenv("RESHARD_SITE", str(own / "site"))
    config = compose([], [own])
    assert (config.seed, config.train.steps, config.train.epochs) == (1, 5, 3)
    assert compose([], [own], "mine") == compose(["seed=9"], [own])


def test_another_programs_config_yaml_is_reported_or_refused(folder, capsys):
    own = folder(config_yaml="server: {port: 80}", broken_yaml="[")
    assert compose([], [own]) == compose()
    assert "config.yaml is not read" in capsys.readouterr().err
    assert "server.port is not a config key" in refusal([], [own], "config")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("defaults: [mine]", "mine.yaml includes itself"),
        ("defaults: [_self_, config]\nseed: 1", "must begin with config"),
        ("defaults: config", "must be a list"),
        ("- seed", "must hold keys"),
        ("seed: 1\nseed: 2", "line 2 repeats seed"),
        ("seed: [", "mine.yaml cannot be parsed: line 1"),
        ("seed: 1".encode("utf-16"), "Save it as UTF-8"),
        ("format: 1\nseed: 1", "the config that a run stores"),
        ("train.lr: 1", "train.lr must be nested"),
        ("train: {stpes: 1}", "mine.yaml: train.stpes .* Did you mean train.steps"),
        ("trainer: {total_epochs: 1}", "trainer.total_epochs .* train.steps"),
        ("models:\n  actor:\n    path: ???", "models.actor.path is .* needs a value"),
        ("algorithm: {name: grpo}", "Write algorithm=grpo"),
        ("algorithm: {clipp: 0.1}", "not an option of ppo. Did you mean clip"),
        ("cluster: {setup: ['echo ${HOME}']}", r"write \\\$\{HOME\}"),
        ("cluster:\n  setup:\n  - echo note: x", "Put it in quotes"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_in_a_line(folder, text, said):
    assert re.search(said, refusal([], [folder(mine_yaml=text)], "mine"))


def test_the_site_file_may_end_in_yml_and_a_config_file_may_choose_another(folder, monkeypatch):
    other = "defaults: [config, {override cluster: h100}, _self_]"
    site = folder(cluster__site_yml="launcher: slurm\naccount: ours", mine_yaml=other)
    monkeypatch.setenv("RESHARD_SITE", str(site))
    assert compose().cluster.account == "ours"
    assert compose([], [], "mine").cluster.hardware == "h100"
    folder(cluster__site_yaml="account: theirs")
    assert "site.yaml and site.yml both exist" in refusal()


def test_a_site_file_in_the_wrong_folder_is_refused(folder, monkeypatch):
    monkeypatch.setenv("RESHARD_SITE", str(folder(site_yaml="account: ours")))
    assert "Move it" in refusal()


@pytest.mark.parametrize("key", ["algorithm.name=grpo", "++algorithm.name=gspo"])
def test_an_algorithm_is_not_chosen_by_its_name_option(key):
    assert "would only rename ppo" in refusal([key])


def test_an_algorithm_with_code_of_its_own_may_have_a_name_of_its_own(tmp_path):
    (tmp_path / "mine.py").touch()
    config = compose(["algorithm.name=mine", "algorithm.module=mine.py"], [tmp_path])
    assert config.algorithm["name"] == "mine"


@pytest.mark.parametrize("text", ["012345", "2024_001", "no", "ON", "true", "1.10"])
def test_text_is_kept_as_typed_in_a_site_file_a_config_file_and_an_override(
    folder, monkeypatch, text
):
    keys = f"account: {text}, partition: {text}, env: {{X: {text}}}, srun_args: [{text}]"
    own = folder(cluster__site_yaml=f"{{{keys}}}", mine_yaml=f"cluster: {{{keys}}}")
    typed = [f"cluster.{key}={text}" for key in ("account", "partition")]
    typed += [f"+cluster.env.X={text}", f"cluster.srun_args=[{text}]"]
    monkeypatch.setenv("RESHARD_SITE", str(own))
    cluster = compose().cluster
    assert (cluster.account, cluster.partition) == (text, text)
    assert (cluster.env, cluster.srun_args) == ({"X": text}, [text])
    assert compose(["cluster=local"], [], "mine").cluster == cluster
    assert compose(["cluster=local", *typed]).cluster == cluster


def test_items_of_an_override_are_kept_as_typed():
    cluster = compose(["cluster.env={A:true,B:1e3}", 'cluster.prefix=[1_0,a:1,"b, 2"]']).cluster
    assert (cluster.env, cluster.prefix) == ({"A": "true", "B": "1e3"}, ["1_0", "a:1", "b, 2"])


def test_a_mapping_may_be_written_as_json():
    config = compose(['data.chat_template_kwargs={"think": false, "note": "a, \'b\': c"}'])
    assert config.data.chat_template_kwargs == {"think": False, "note": "a, 'b': c"}


def test_numbers_and_switches_in_a_file_keep_their_meaning(folder):
    text = "train: {steps: 010, lr: 1e-3}\ndata: {shuffle: no}\n"
    text += "algorithm: {clip: 1e-1, bootstrap: yes}"
    typed = ["train.steps=10", "train.lr=0.001", "data.shuffle=false"]
    typed += ["algorithm.clip=0.1", "algorithm.bootstrap=true"]
    own = folder(mine_yaml=f"defaults: [config, _self_]\n{text}")
    assert repr(compose([], [own], "mine")) == repr(compose(typed))


@pytest.mark.soak
@settings(max_examples=3)
@given(st.lists(st.from_regex(r"[0-9][0-9_.:exobE+-]{0,6}[0-9]", fullmatch=True), min_size=30))
def test_any_word_that_looks_like_a_number_stays_a_word(tmp_path_factory, words):
    (own := tmp_path_factory.mktemp("own") / "cluster").mkdir()
    (own / "mine.yaml").write_text("setup:\n" + "".join(f"- {word}\n" for word in words))
    assert compose(["cluster=mine"], [own.parent]).cluster.setup == words


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("num_generations=8", "generation.samples_per_prompt"),
        ("trainer.total_epochs=15", "train.steps"),
        ("data.max_response_length=512", "generation.max_new_tokens"),
        ("max_completion_length=512", "generation.max_new_tokens"),
        ("+actor_rollout_ref.rollout.n=5", "generation.samples_per_prompt"),
        ("actor_rollout_ref.actor.optim.lr=1e-6", "train.lr"),
        ("critic.optim.lr=1e-5", "models.critic.lr"),
        ("algorithm.adv_estimator=grpo", "algorithm=grpo"),
        ("algorithm.kl_ctrl.kl_coef=0.001", "train.kl_coef"),
        ("train.num_train_epochs=3", "train.steps"),
        ("per_device_train_batch_size=4", "train.batch_size"),
        ("top_p=0.9", "generation.top_p"),
        ("models.critc.lr=1e-5", "models.critic.lr"),
    ],
)
def test_a_key_of_trl_or_verl_leads_to_the_right_one(theirs, ours):
    assert ours in refusal([theirs]).partition(". ")[2]


def test_a_flag_of_trl_leads_to_the_right_key(capsys):
    with pytest.raises(SystemExit):
        launch.main(["--num_generations=8"])
    assert "Did you mean generation.samples_per_prompt?" in capsys.readouterr().err


def test_every_key_that_is_suggested_exists():
    from conf.algorithm_keys import COMMON
    from conf.key_names import HINTS
    from conf.keys import walk
    from conf.shared_options import SharedOptions

    algorithms = [compose([f"algorithm={name}"]).algorithm for name in ("ppo", "grpo", "dpo", "rm")]
    known = {*KEYS, *(f"algorithm.{option}" for each in (*algorithms, COMMON) for option in each)}
    known |= {name for name, _ in walk(SharedOptions, "algorithm.")}
    suggested = set(re.findall(r"[a-z]+(?:\.\w+)+", " ".join(HINTS.values())))
    assert suggested - known == {"metrics.jsonl"}


@pytest.mark.parametrize(
    "keys",
    [
        "cluster.nodes=1000000",
        "cluster.devices_per_node=1000000",
        "cluster=h100 cluster.nodes=2049",
    ],
)
def test_a_cluster_beyond_the_limit_is_refused_before_any_planning(keys):
    assert "at most 16,384" in refusal(keys.split())


def test_the_largest_cluster_is_admitted():
    assert compose(["cluster=h100", "cluster.nodes=2048"]).cluster.devices == 16_384


@pytest.mark.parametrize(
    "override", ["data.chat_template_kwargs.think={}", "data.chat_template_kwargs={{think: {}}}"]
)
@pytest.mark.parametrize(("typed", "meant"), [("no", False), ("On", True), ("'off'", "off")])
def test_a_templates_switch_means_on_the_command_line_what_it_does_in_a_file(
    folder, override, typed, meant
):
    own = folder(mine_yaml=f"data:\n  chat_template_kwargs:\n    think: {typed}")
    for config in (compose([override.format(typed)]), compose([], [own], "mine")):
        assert config.data.chat_template_kwargs == {"think": meant}


def test_an_algorithms_option_written_with_a_dot_in_a_file_is_told_to_be_nested(folder):
    own = folder(mine_yaml="algorithm: grpo\nalgorithm.clip_high: 0.28")
    assert "algorithm.clip_high must be nested" in refusal([], [own], "mine")
