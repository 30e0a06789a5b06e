import pytest
import yaml

from bfdet_ray.config import checked_names, load_config, settings
from bfdet_ray.errors import BFDetError

YAML = "seed: 3\ndata:\n  images: /photos\n  novel: [crème, hot dog]\ntrain:\n  rate: 1e-3  # peak\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(*overrides, text=YAML, encoding="utf-8"):
        (tmp_path / "run.yaml").write_text(text, encoding)
        return load_config("run.yaml", overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_typed_and_the_rest_keeps_the_papers_defaults(load, encoding, newline):
    config = load(text=YAML.replace("\n", newline), encoding=encoding)
    assert (config.seed, config.data.novel, config.train.rate) == (3, ["crème", "hot dog"], 0.001)
    paper = {"gamma": 2, "theta": 0.6, "alpha": 0.6, "beta": 0.5, "omega": 0.6, "n_bg": 5, "n_fr": 5, "n_q": 3}
    assert config.label.model_dump(include=set(paper)) == paper


def test_overrides_beat_the_file_and_the_last_one_wins(load):
    config = load("seed=4", "seed = 5", "label.centred=false", "output=/runs/a=b#1")
    assert (config.seed, config.label.centred, config.output, config.train.rate) == (5, False, "/runs/a=b#1", 0.001)


def test_null_unsets_a_value(load):
    assert load("train.steps=9", "train.steps=null").train.steps is None


def test_dotted_keys_and_empty_values_in_a_file(load):
    expected = load_config(None, ["data.images=/photos"])
    assert load(text="data.images: /photos\nseed:\nlabel:\ntrain:\n  steps:\n") == expected
    assert load("data.images=/photos", text="# nothing yet\n") == expected


@pytest.mark.parametrize("names", ["no,007, hot dog,NO", "[no, 007, 'hot dog']"])
def test_names_stay_text(load, names):
    from_file = load(text=f"data.images: /photos\nlabel:\n  vocabulary: {names}\n")
    assert from_file.label.vocabulary == load(f"label.vocabulary={names}").label.vocabulary == ["no", "007", "hot dog"]


def test_paths_become_absolute_but_model_names_and_uris_do_not(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    config = load("data.images=a/", "data.annotations=~/b.json", "output=s3://bucket/run/", "detector.weights=./model")
    assert (config.data.images, config.detector.weights) == (f"{tmp_path}/a", f"{tmp_path}/model")
    assert (config.data.annotations, config.output) == ("/home/someone/b.json", "s3://bucket/run")
    assert load("llm.model=maker/model").llm.model == "maker/model"


def test_a_vocabulary_turns_discovery_off_unless_it_is_asked_for(load):
    assert load().label.discovers
    assert not load("label.vocabulary=a").label.discovers
    assert load("label.vocabulary=a", "label.discover=true").label.discovers


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ("train.step=5", r"unknown setting train\.step; did you mean train\.steps\?"),
        ("lable.min_score=0", r"did you mean label\.min_score\?"),
        ("other.yaml", "write key=value"),
        ("train.steps=many", r"train\.steps: .*integer"),
        ("train.rate=nan", r"train\.rate"),
        ("label.theta=1.5 seed=-1", r"seed: .*label\.theta: "),
        ("label.pool=all", "'dataset' or 'region'"),
        ("data.images=", r"data\.images"),
        ("data.novel=[a,", r"data\.novel is not valid YAML"),
        ("data.known=Crème", "crème cannot be both known and novel"),
        ("data.val_images=val", "needs val_annotations"),
        ("label.vocabulary=,", "vocabulary is empty"),
        ("label.discover=false", "needs a vocabulary"),
        ("train.workers=4 train.batch_size=2", "4 workers need a batch_size of 4"),
        ("llm.url=localhost:8000", "must look like http"),
    ],
)
def test_a_bad_override_is_explained_on_one_line(load, overrides, problem):
    with pytest.raises(BFDetError, match=rf"^.*{problem}.*\Z"):
        load(*overrides.split())


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", r"data\.images: Field required"),
        ("data:\n  image: /photos\n", r"did you mean data\.images\?"),
        ("- seed\n", r"run\.yaml must hold `key: value` settings"),
        ("data:\n\timages: /photos\n", r"run\.yaml is not valid YAML.*line 2"),
        (YAML + "seed: 4\n", "seed is given twice"),
    ],
)
def test_a_bad_file_is_explained_on_one_line(load, text, problem):
    with pytest.raises(BFDetError, match=rf"^.*{problem}.*\Z"):
        load(text=text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BFDetError, match=r"gone\.yaml: No such file"):
        load_config(tmp_path / "gone.yaml")


@pytest.mark.parametrize("url", ["http://me:secret@127.0.0.1/v1", "http://127.0.0.1/v1?key=secret"])
def test_a_key_in_the_url_is_refused_without_being_repeated(load, url):
    with pytest.raises(BFDetError, match="BFDET_LLM_API_KEY") as caught:
        load(f"llm.url={url}")
    assert "secret" not in str(caught.value)


def test_every_setting_is_documented():
    assert [key for key, field in settings() if not field.description] == []


def test_a_file_states_its_differences_from_those_that_it_extends(load, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/first.yaml").write_text(YAML + "  steps: 5\n")
    (tmp_path / "shared/second.yaml").write_text("extends: first.yaml\nseed: 4\n")
    config = load("train.tau=0.5", text="extends: [shared/second.yaml]\ntrain:\n  steps: null\n  epochs: 2\n")
    assert (config.seed, config.train.rate, config.train.steps, config.train.tau) == (4, 0.001, None, 0.5)
    with pytest.raises(BFDetError, match="in a circle"):
        load(text="extends: run.yaml\n")


def test_data_starts_from_its_root_and_stages_from_the_run_folder(load):
    config = load("data.root=s3://bucket/data", "data.annotations=a/b.json", "output=s3://bucket/x/y", "stages=../z")
    assert (config.data.images, config.data.annotations) == ("/photos", "s3://bucket/data/a/b.json")
    assert config.stages == "s3://bucket/x/z"


def test_a_detectron_kind_brings_its_own_defaults_which_survive_being_saved(load):
    config = load("data.annotations=a.json", "detector.kind=centernet2", "train.augment=none")
    assert (config.detector.weights, config.detector.masks, config.label.matcher) == (None, True, "clip")
    assert (config.train.scope, config.train.augment, config.base.augment) == ("all", "none", "flip")
    assert load(text=yaml.safe_dump(config.model_dump())) == config


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ("detector.host=detic", "detic does not go with owl: it needs kind faster_rcnn_c4 or centernet2"),
        ("detector.kind=centernet2 detector.host=regionclip", "it needs kind clip_c4"),
        ("detector.kind=clip_c4 detector.backbone=swin_b", "needs kind centernet2"),
        ("detector.masks=true", "masks does not apply to kind owl"),
        ("detector.kind=centernet2 detector.host=vldet", r"vldet needs data\.captions"),
        ("detector.kind=centernet2 data.captions=c.json", r"base has no use for data\.captions"),
        ("detector.kind=centernet2 data.annotations=null", r"needs data\.annotations"),
        ("detector.kind=centrenet2", "'centernet2'"),
    ],
)
def test_a_pairing_that_makes_no_sense_is_refused(load, overrides, problem):
    with pytest.raises(BFDetError, match=problem):
        load("data.annotations=a.json", *overrides.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["crème\nhot dog\n", "# mine\r\n cre\u0300me \r\n\r\nhot\xa0 dog,\r\nCRÈME", "crème, hot dog\r\n"]
)
def test_names_come_from_a_text_file_as_editors_save_it(load, tmp_path, text, encoding):
    (tmp_path / "my names.TXT").write_bytes(text.encode(encoding))
    config = load("label.vocabulary=my names.TXT", "data.novel=my names.TXT")
    assert config.label.vocabulary == config.data.novel == ["crème", "hot dog"]
    assert load("data.novel=null", "data.root=sub", "data.known=../my names.TXT").data.known == ["crème", "hot dog"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("cat\ncrème".encode("cp1252"), "line 2, is not UTF-8"),
        (b"id,name\n1,cat", "line 1: 'id,name' looks like several columns"),
        (b"\r\n", "lists no names"),
        (b"x" * 201, "over 200 characters"),
        ("\n".join(map(str, range(25_001))).encode(), "limit of 25,000 names"),
        (b"cat\n" * 300_000, "limit of 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_of_names_is_explained(load, tmp_path, content, problem):
    (tmp_path / "names.txt").write_bytes(content)
    with pytest.raises(BFDetError, match=rf"^label\.vocabulary: .*names\.txt.*{problem}"):
        load("label.vocabulary=names.txt")


def test_names_from_a_request_never_open_a_file(tmp_path):
    (tmp_path / "names.txt").write_text("private")
    assert checked_names(f"{tmp_path}/names.txt") == [f"{tmp_path}/names.txt"]


def test_every_unknown_setting_is_named_at_once(load):
    with pytest.raises(BFDetError, match=r"mean label\.vocabulary\? .*mean train\.steps\?"):
        load("vocabulary=cat", "train.stpes=1")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (YAML + "#" * 2_000_000, "limit of 2 MB"),
        ("data:\n  root: [&a [x, x], [*a, *a]]", "a value or a list of values"),
    ],
    ids=["size", "nesting"],
)
def test_a_settings_file_has_limits(load, text, problem):
    with pytest.raises(BFDetError, match=problem):
        load(text=text)
