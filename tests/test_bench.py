"""oneflash bench."""

import dataclasses
import json
import os
import subprocess
import sys
import types
from xml.etree import ElementTree

import pytest
import torch
from checks import cases

import oneflash
from oneflash import _abi, _cli
from oneflash._bench import contestants, graphs, report, rows, sweep, timing, upstream
from oneflash._bench.race import race_row
from oneflash._bench.workload import Workload

TINY = "batch=1,keys=70,heads=2,dim=32,dtype=fp32,causal"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "ceiling", lambda timer: ("a fixed figure", 1e11))
    monkeypatch.setattr(timing, "memory_ceiling", lambda timer: 1e10)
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


def test_a_report_has_results_ratios_and_plans_but_nothing_personal(bench, tmp_path, monkeypatch):
    right = oneflash.attention

    def attention(q, *arguments, **options):
        if q.shape[1] == 30:
            raise OSError(r"cannot open C:\Users\Some One\lib.dll")
        return right(q, *arguments, **options)

    monkeypatch.setattr(oneflash, "attention", attention)
    monkeypatch.chdir(tmp_path)
    words = "--shape", TINY, "--shape", "keys=30,heads=1", "--passes=forward", "--report"
    assert bench(*words) == 1
    text = (tmp_path / "oneflash-report.json").read_text()
    sound, failed = json.loads(text)["rows"]
    assert sound["result"] == "ok"
    assert sound["ratios"]["torch"] > 0
    assert sound["plans"][0].startswith("forward on cpu")
    assert (failed["result"], failed["reason"]) == ("failed", "cannot open (a path)")
    assert "/" not in text
    assert len(text) < 2000
    assert bench(*words) == 2
    with pytest.raises(SystemExit, match="2"):
        bench("--report", "grid")
    assert (tmp_path / "oneflash-report.json").read_text() == text


def test_programs_race_beside_torch(bench, tmp_path):
    pytest.importorskip("transformers")
    only = ["time, forward", "batch 8, padded, over", "training", "BERT", "50257", "residual"]
    assert bench("programs", *(f"--only={x}" for x in only), "--json", tmp_path / "run.json") == 0
    results = json.loads((tmp_path / "run.json").read_text())["programs"]
    baselines = [next(iter(result["seconds"])) for result in results]
    assert baselines == ["torch", "copy", "copy", "sdpa", "sdpa", "sdpa"]
    assert all(list(result["seconds"])[1:] == ["activated", "onefa"] for result in results[3:])


def test_jax_races_beside_torch(bench, tmp_path):
    pytest.importorskip("jax")
    assert bench("jax", "--only", "bf16 d64 causal", "--json", tmp_path / "run.json") == 0
    results = json.loads((tmp_path / "run.json").read_text())["programs"]
    assert [list(result["seconds"]) for result in results] == [["torch", "jax"]] * 2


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
        (["--report", "--variant=x"], "takes neither --variant"),
        (["--report=x.json", "--json=x.json"], "--json and --report are both"),
        (["--shape", "keys=-4"], "--shape has 'keys=-4'"),
        (["--shape", "heads=6,kv_heads=4"], "kv_heads=4, but that must divide 6"),
        (["--shape", "keys=1000000000,heads=60000"], "whose inputs take 4.61e+07 GB"),
        (["--shape", "decode", "--passes", "backward"], "these rows have only a forward"),
        (["--passes", "none"], "a pass is 'none'"),
        (["--json", "run.svg", "--chart", "./run.svg"], "are both 'run.svg'"),
        (["--variant", "best peer"], "a name that no peer has"),
        (["--peers", "fa9"], "a peer is 'fa9'"),
        (["--variant", "a:b"], "--variant is 'a:b'"),
        (["--seed", "1"], "--seed is given, but applies only to the group sweep"),
        (["sweep", "--families", "audio"], "a family is 'audio', but must be among: language"),
        (["sweep", "--draws", "2", "--families", "short"], "too few to draw any"),
        (["--variant", "a:ONEFLASH_LIBRARY=missing.so"], "missing.so"),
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


def test_the_efficient_kernel_gets_a_groups_heads_as_rows():
    work = Workload(
        rows.parse_shape("batch=2,keys=50,heads=6,kv_heads=2,decode", ()), torch.device("cpu")
    )
    inputs = [x.transpose(1, 2) for x in (work.q, work.k, work.v)]
    found = contestants.PEERS["efficient"].prepare(work).attend(*inputs, None)
    torch.testing.assert_close(found, oneflash.attention(*inputs, layout="bhsd"), atol=0.02, rtol=0)


def shrunk(row):
    lengths = tuple(min(length, 150 + 9 * index) for index, length in enumerate(row.lengths[:3]))
    keys = min(row.keys, 300)
    return dataclasses.replace(
        row,
        batch=2,
        keys=keys,
        queries=keys if row.queries == row.keys else min(row.queries, 40),
        lengths=lengths,
        query_lengths=tuple(min(each, 40) for each in row.query_lengths[:3]),
        window=row.window // 16,
        listed=min(row.listed, 20),
        heads=min(row.heads // row.kv_heads, 4),
        kv_heads=1,
    )


@pytest.fixture
def timer(monkeypatch):
    monkeypatch.setattr("oneflash._bench.workload._COLD_BYTES", 1)
    return timing.Timer(torch.device("cpu"), 1, False, 1e-4)


@pytest.mark.parametrize("group", [*rows.groups(2), "sweep"])
def test_every_row_passes_its_check_when_shrunk(group, timer):
    other = contestants.variant(f"other:ONEFLASH_LIBRARY={_abi.LIBRARY_PATH}")
    racing = [contestants.variant("ours"), other, contestants.PEERS["torch"]]
    members = sweep.draw(0, 40) if group == "sweep" else rows.groups(2)[group]
    for row in members[::7] if group in ("grid", "cpu") else members:
        for result in race_row(shrunk(row), row.passes, racing, timer):
            ours, other, peer = (entry["status"] for entry in result["entries"].values())
            assert other == ("n/a" if row.listed or row.through_flex else "ok"), (row.name, result)
            assert ours == "ok" and peer in ("ok", "n/a"), (row.name, result)


@pytest.mark.cuda
def test_rows_are_replayed_from_graphs_on_a_gpu(target, timer):
    timer = dataclasses.replace(timer, device=torch.device("cuda"))
    racing = [contestants.variant("ours"), contestants.PEERS["torch"]]
    with graphs.one_stream(timer.device):
        for row in (*rows.groups(1)["hard"], *sweep.draw(0, 10)):
            for result in race_row(shrunk(row), row.passes, racing, timer):
                ours, peer = (entry["status"] for entry in result["entries"].values())
                assert ours != "wrong" and ours != "failed" and peer != "wrong", str(result)


def test_a_result_that_is_wrong_outside_the_sample_is_caught_by_a_peer(timer, monkeypatch):
    right = oneflash.attention

    def wrong(q, k, v, **options):
        out = right(q, k, v, **options)
        out[0, 5, 0] = 0
        return out

    monkeypatch.setattr(oneflash, "attention", wrong)
    racing = [contestants.variant("ours"), contestants.PEERS["torch"]]
    (result,) = race_row(rows.Row("", 2, 70, 2, 32), ["forward"], racing, timer)
    assert result["entries"]["ours"]["reason"] == "wrong result: it is like no peer's"


def test_a_seed_decides_the_rows_of_a_sweep():
    drawn = sweep.draw(7, 200)
    assert drawn[:50] == sweep.draw(7, 50) != sweep.draw(8, 50)
    assert {row.family for row in drawn} == set(sweep.FAMILIES)
    for row in drawn:
        assert all(queries <= keys for queries, keys in zip(row.query_lengths, row.lengths))


def test_a_sweep_reports_its_families_and_worst_rows(bench, timer, monkeypatch, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    draw, stored, chart = sweep.draw, tmp_path / "run.json", tmp_path / "run.svg"
    monkeypatch.setattr(sweep, "draw", lambda *given: [shrunk(row) for row in draw(*given)])
    words = ["sweep", "--seed=3", "--draws=20", "--families=encoder,masks", "--peers=torch,stored"]
    assert bench(*words, "--json", stored, "--chart", chart) == 0
    run, text = json.loads(stored.read_text()), capsys.readouterr().out
    ratios = [
        min(entries["torch"]["seconds"], entries["stored"]["seconds"])
        / entries["oneflash"]["seconds"]
        for entries in (result["entries"] for result in run["results"])
    ]
    means = {each["section"]: each for each in run["summary"] if each["against"] == report.BEST}
    assert set(means) == {"sweep", "sweep, encoder", "sweep, masks"}
    mean = torch.tensor(ratios).log().mean().exp()
    assert means["sweep"]["geometric_mean"] == pytest.approx(float(mean), rel=1e-5)
    assert means["sweep"]["ahead"] == sum(ratio >= 1 for ratio in ratios) / len(ratios)
    assert f"Worst rows of oneflash\n{min(ratios):.2f}  #0" in text
    assert "\n      forward on cpu" in text
    assert "masks" in ElementTree.parse(chart).getroot().itertext()


def test_our_aliases_are_not_taken_for_peers(tmp_path):
    program = (
        "import oneflash; oneflash.activate('fa2', 'fa3');"
        "from oneflash._bench import upstream;"
        "import sys; sys.path.append(sys.argv[1]);"
        "print(upstream.fa3(), upstream.fa4().MARK);"
        "from flash_attn import flash_attn_func"
    )
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (tmp_path / "flash_attn" / "cute" / "interface.py").touch()
    (tmp_path / "flash_attn" / "cute" / "__init__.py").write_text("MARK = 'real'")
    found = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert found == "None real\n"


def test_fa3_is_driven_as_a_serving_engine_drives_it(timer, monkeypatch):
    def with_kvcache(q, k, v, *, cache_seqlens, page_table, cu_seqlens_q, causal, **rest):
        assert rest == {"max_seqlen_q": 40, "num_splits": 0, "window_size": (-1, -1)}
        return oneflash.cache_attention(
            q, k, v, cache_seqlens, block_table=page_table, cu_seqlens_q=cu_seqlens_q, causal=causal
        )

    fa3 = types.SimpleNamespace(flash_attn_with_kvcache=with_kvcache)
    monkeypatch.setattr(upstream, "fa3", lambda: fa3)
    row = next(row for row in rows.groups(1)["hard"] if row.query_lengths)
    racing = [contestants.variant("ours"), contestants.PEERS["fa3"]]
    (result,) = race_row(shrunk(row), ["forward"], racing, timer)
    assert result["entries"]["fa3"]["status"] == "ok", result


def test_flops_count_visible_pairs():
    row = rows.Row("", heads=1, dim=8, lengths=(3, 5), causal=True, window=2)
    assert Workload(row, torch.device("cpu")).forward_flops == 4 * 8 * (5 + 9)
