import subprocess
import sys

import pytest

from tests.harness import yolobatch
from yolobatch.config.arguments import Parser, deserialize_job_options, merge_config_file, serialize_job_options
from yolobatch.config.options import Config
from yolobatch.config.yaml_file import validate_model
from yolobatch.errors import UserError


def parse_arguments(*arguments):
    return validate_model(
        Config,
        merge_config_file(Parser("", "", Config.model_fields).parse_options(["--out", "o", *map(str, arguments)])),
    )


def parse_with_config_file(tmp_path, text, *arguments):
    (tmp_path / "c.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return parse_arguments("--config", tmp_path / "c.yaml", *arguments)


def test_command_line_overrides_config_file(tmp_path):
    config = parse_with_config_file(
        tmp_path, "epochs: 3\nbatch-size: 4\nresplit: yes\nimgsz: 300", "--epochs", 5, "--no-resplit"
    )
    assert (config.epochs, config.batch_size, config.resplit, config.img_size) == (5, 4, False, 320)


def test_names_are_parsed_as_strings(tmp_path):
    config = parse_with_config_file(
        tmp_path, "classes: [no, on, 007, null, 1.10, 猫]\nname: 2027-01-01\nrename: {1: off}"
    )
    assert config.classes == ["no", "on", "007", "null", "1.10", "猫"]
    assert (config.name, config.rename) == ("2027-01-01", {"1": "off"})


@pytest.mark.parametrize(
    ("line", "weights"), [("weights:", "yolov5s.pt"), ("weights: null", "yolov5s.pt"), ("weights: ''", "")]
)
def test_only_an_empty_string_trains_from_scratch(tmp_path, line, weights):
    assert parse_with_config_file(tmp_path, line).weights == weights


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_file_with_byte_order_mark_and_crlf(tmp_path, encoding):
    assert parse_with_config_file(tmp_path, "classes: é, b\r\nepochs: 7 \r\n".encode(encoding)).classes == ["é", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", r"c\.yaml: epoch is not a known key\. Did you mean epochs\?"),
        ("epochs: many", r"c\.yaml: epochs cannot be 'many'"),
        ("epochs: 1\nepochs: 2", "line 2.*epochs is given twice"),
        ("img: 64\nimg-size: 96", "img_size is given twice"),
        ("- epochs", "key: value"),
        ("name:\xa0a\nepochs: 1", "no-break spaces"),
        ("a: [", "not valid YAML"),
        ("name: é".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_config_file_errors_are_reported(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse_with_config_file(tmp_path, text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--epoch 3", "--epoch is not a known option. Did you mean --epochs?"),
        ("--epochs 0", "--epochs cannot be '0'"),
        ("--name ../up", "--name cannot be"),
        ("--val-fraction 0.6 --test-fraction 0.5", "nothing to train on"),
        ("--gpus 8 --batch-size 4", "shared by all 8"),
        ("--img-size 640 480", "one number"),
        ("--device gpu", "use auto, cpu"),
    ],
)
def test_command_line_errors_are_reported(arguments, message):
    yolobatch("run", "--data", "d", "--out", "o", *arguments.split()).assert_refused(message)


def test_train_py_option_aliases():
    config = parse_arguments(*"--img 416 416 --batch 8 --adam --noval --cache --freeze 0 1 2 --device 1,0".split())
    assert (config.img_size, config.batch_size, config.optimizer, config.notest) == (416, 8, "adam", True)
    assert (config.cache_images, config.freeze, config.gpu_indices, config.ranks) == ("ram", [0, 1, 2], [1, 0], 2)


@pytest.mark.parametrize(
    ("bucket", "out"), [("team/cells", "gs://team/cells"), ("s3://team", "s3://team"), ("./team", "./team")]
)
def test_bucket_without_scheme_defaults_to_gcs(tmp_path, bucket, out):
    (tmp_path / "c.yaml").write_text(f"bucket: {bucket}")
    assert (
        parse_arguments("--bucket", bucket).out == out == merge_config_file({"config": str(tmp_path / "c.yaml")})["out"]
    )


def test_job_options_round_trip_without_secrets_in_arguments(monkeypatch):
    config = parse_arguments(
        "--data", "https://me:hunter2@127.0.0.1/d.zip?key=sesame", "--classes", "a b,$c", "--weights", ""
    )
    arguments, environment = serialize_job_options(dict(config))
    assert "hunter2" not in str(arguments) and "sesame" not in str(arguments)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert validate_model(Config, deserialize_job_options(arguments[1])) == config


def test_help_lists_every_option_and_imports_no_heavy_dependency():
    command = [sys.executable, "-X", "importtime", "-m", "yolobatch", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--val-fraction" in result.stdout
    assert not {"numpy", "torch", "fsspec"} & set(result.stderr.split())
