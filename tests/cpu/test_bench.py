import json

import pytest
import torch

import pureflash
from pureflash import bench, cli
from pureflash.bench import contenders, suites

QUICK = ["bench", "--quick", "--device", "cpu"]


def test_the_hub_suite_is_hugging_faces():
    workloads = list(suites.hub(torch.device("cuda"), quick=False))
    assert [w.lengths for w in workloads] == [(4096 + extra,) for extra in (128, 256, 320, 384, 448, 512)]
    assert {(w.heads, w.dim, w.dtype, w.causal) for w in workloads} == {(24, 128, torch.bfloat16, False)}
    assert workloads[0].name == "cuda_attn_L128_bfloat16" and workloads[0].flops == 4 * 4224**2 * 24 * 128


def test_the_command_with_every_output(tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.jsonl"), "--plot", str(tmp_path / "out.png")]
    assert cli.main([*QUICK, "--only", "L128", "--profile", *files]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("pureflash (torch)", "torch-sdpa", "TFLOP/s", "Self CPU", "geometric mean"))
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(r["contender"], r["ok"], r["p50_ms"] > 0) for r in records] == [
        ("pureflash", True, True),
        ("torch-sdpa", True, True),
    ]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_of_ours_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(pureflash.fa2, "flash_attn_func", lambda q, k, v: v)
    assert cli.main([*QUICK, "--only", "L128"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_users_contenders_are_rows_whatever_they_do(tmp_path):
    def broken(q, k, v):
        raise ValueError("no kernel image")

    mine = {r"_a $\b$": pureflash.flash_attn_func, "broken": broken, "nan": lambda q, k, v: q * torch.nan}
    results = bench.run(contenders=mine, device="cpu", quick=True, only="L128")
    assert [(r.ok, r.error) for r in results[2:]] == [(True, None), (False, "no kernel image"), (False, None)]
    assert "no kernel image" in bench.table(results)
    bench.plot(results, tmp_path / "out.svg")
    bench.write_json(results, tmp_path / "out.jsonl")
    assert "NaN" not in (tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize(
    ("suite", "only"),
    [
        ("forward", "512_h4"),
        ("backward", "512_h4"),
        ("ragged", ".."),
        ("decode", "2x1024"),
        ("batching", "2x"),
        ("deterministic", "512_h4"),
        ("softmax", "512_h4"),
        ("training", ""),
        *(("models", only) for only in ("bert_dropout", "padding", "t5", "minilm", "sd15_cross", "speculative")),
        ("models", "gpt2_dropout"),
    ],
)
def test_other_suites(suite, only):
    assert all(result.ok for result in bench.run(suite, device="cpu", quick=True, only=only))


@pytest.mark.parametrize("name", ["bwd_vae", "fwd_bert_float32"])
def test_cudnn_is_not_given_what_it_would_crash_on_or_misread(name):
    gpu = torch.device("cuda")
    (workload,) = (w for w in suites.WORKLOADS["models"](gpu, True) if w.name == name)
    with pytest.raises(NotImplementedError, match="takes no float32"):
        contenders.lineup(gpu, "models")["torch-cudnn"](workload, None)


def test_dropout_without_its_gain_is_wrong():
    def faint(q, k, v, dropout_p):
        return pureflash.flash_attn_func(q, k, v, dropout_p) * (1 - dropout_p)

    results = bench.run("models", contenders={"faint": faint}, device="cpu", quick=True, only="fwd_bert_dropout")
    assert [(r.ok, r.error) for r in results] == [(True, None), (True, None), (False, None)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--only", "zzz"], "no workload"), (["--device", "gpu"], "the device 'gpu' cannot be used")],
)
def test_bad_arguments(arguments, message, capsys):
    assert cli.main([*QUICK, *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_folder_is_named_before_the_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main([*QUICK, "--json", str(tmp_path / "missing" / "out.jsonl")])
    assert "a folder that exists" in capsys.readouterr().err


def test_the_ways_in_are_timed_and_checked():
    results = bench.run("ways", device="cpu", quick=True, only="tiny_eager")
    ways = {r.workload.rpartition("_")[2] for r in results}
    assert ways >= {"dense", "varlen", "kvcache", "fa3", "raw", "hub", "sdpa", "module"}
    assert all(r.ok and r.speedup for r in results)
