"""oneflash bench."""

import dataclasses
import json
import os
from xml.etree import ElementTree

import pytest
import torch
from checks import cases

import oneflash
from oneflash import _cli
from oneflash._bench import contestants, report, rows, timing
from oneflash._bench.race import race_row
from oneflash._bench.workload import Workload

TINY = "batch=1,keys=70,heads=2,dim=32,dtype=fp32,causal"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "ceiling", lambda timer: ("a fixed figure", 1e11))
    return lambda *words: _cli.main(
        ["bench", "--device=cpu", "--turns=1", "--sustained", *map(str, words)]
    )


def test_bench_writes_a_table_json_and_a_chart(bench, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    label, stored, chart = "$x^2$ <b>", tmp_path / "run.json", tmp_path / "run.svg"
    variants = ("--variant", label, "--variant", "forced:ONEFLASH_BACKEND=sm90")
    assert (
        bench(
            "--shape", TINY, "--peers=torch,stored", *variants, "--json", stored, "--chart", chart
        )
        == 0
    )
    forward, backward = json.loads(stored.read_text())["results"]
    for result, passes in ((forward, 1), (backward, 2.5)):
        for name in (label, "torch", "stored"):
            entry = result["entries"][name]
            assert entry["speed"] * entry["seconds"] == pytest.approx(
                passes * 4 * 32 * 2 * 70 * 71 / 2
            )
        assert result["entries"]["forced"]["status"] == "n/a"
    assert "ONEFLASH_BACKEND" not in os.environ
    assert f"custom forward: {label} / best peer" in capsys.readouterr().out
    assert label in ElementTree.parse(chart).getroot().itertext()


@cases("broken", ["forward", "backward"])
def test_bench_times_no_wrong_result_and_carries_on(bench, monkeypatch, capsys, broken):
    right = oneflash.attention

    def wrong(q, k, v, **options):
        if q.shape[1] == 70:
            k = k * 1.5 - (k.detach() * 0.5 if broken == "backward" else 0)
        return right(q, k, v, **options)

    monkeypatch.setattr(oneflash, "attention", wrong)
    assert bench("--shape", TINY, "--shape", "keys=30,heads=1", "--passes", broken) == 1
    text = capsys.readouterr().out
    assert f"wrong result: {'out' if broken == 'forward' else 'dk'} is off" in text
    assert "over 1 of 2 rows" in text


@cases(
    "words,message",
    [
        (["grids"], "a group is 'grids', but must be among: grid"),
        (["--shape", "keys=-4"], "--shape has 'keys=-4'"),
        (["--shape", "heads=6,kv_heads=4"], "kv_heads=4, but that must divide 6"),
        (["--shape", "keys=1000000000,heads=60000"], "whose inputs take 4.61e+07 GB"),
        (["--shape", "decode", "--passes", "backward"], "these rows have only a forward"),
        (["--passes", "none"], "a pass is 'none'"),
        (["--json", "run.svg", "--chart", "./run.svg"], "are both 'run.svg'"),
        (["--variant", "best peer"], "a name that no peer has"),
        (["--peers", "fa9"], "a peer is 'fa9'"),
        (["--variant", "a:b"], "--variant is 'a:b'"),
        (["--only", "nothing"], "no row's name contains"),
    ],
)
def test_bench_names_a_bad_argument(bench, capsys, monkeypatch, tmp_path, words, message):
    monkeypatch.chdir(tmp_path)
    assert bench(*words) == 2
    assert message in capsys.readouterr().err


@cases("peer,shape", [("alias", "window=8"), ("alias", "page=16"), ("stored", "queries=99")])
def test_a_peer_that_cannot_run_a_row_is_not_called_wrong(bench, tmp_path, peer, shape):
    stored = tmp_path / "run.json"
    assert bench("--shape", f"{TINY},{shape}", "--peers", peer, "--json", stored) == 0
    assert json.loads(stored.read_text())["results"][0]["entries"][peer]["status"] == "n/a"


@pytest.mark.parametrize("group", rows.groups(2))
def test_every_row_passes_its_check_when_shrunk(group, monkeypatch):
    monkeypatch.setattr("oneflash._bench.workload._COLD_BYTES", 1)
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-4)
    timer, racing = timing.Timer(torch.device("cpu"), 1, 0.0), [contestants.variant("ours")]
    members = rows.groups(2)[group]
    for row in members[::7] if group in ("grid", "cpu") else members:
        lengths = tuple(
            min(length, 150 + 9 * index) for index, length in enumerate(row.lengths[:3])
        )
        small = dataclasses.replace(
            row,
            batch=2,
            keys=300,
            queries=0,
            lengths=lengths,
            window=row.window // 16,
            heads=row.heads // row.kv_heads,
            kv_heads=1,
        )
        for result in race_row(small, small.passes, racing, timer):
            assert result["entries"]["ours"]["status"] == "ok", (row.name, result)


def test_flops_count_visible_pairs():
    row = rows.Row("", heads=1, dim=8, lengths=(3, 5), causal=True, window=2)
    assert Workload(row, torch.device("cpu")).forward_flops == 4 * 8 * (5 + 9)


def test_fa3s_level_is_carried_over_on_an_h100_only():
    def level(device_name, recorded):
        run = dict(device="cuda", device_name=device_name, ours=["ours"])
        result = dict(decode=False, entries=dict(cudnn=dict(speed=500e12), ours=dict(speed=9e15)))
        report.add_fa3_level(run, result, recorded)
        return report.peer_speeds(run, result)[report.BEST] / 1e12

    assert level("NVIDIA H100", rows.Recorded(756, 634)) == pytest.approx(500 * 1.19)
    assert level("NVIDIA H100", rows.Recorded(394, 445)) == 500
    assert level("NVIDIA H100", rows.Recorded(601)) == 601
    assert level("NVIDIA A100", rows.Recorded(601)) == 500
