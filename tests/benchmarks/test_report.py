import pytest
import report
from records import RESULTS, Figures, Row, load_rows, save_row
from rows import GROUPS, ONNX_RUNTIME, WORKLOADS


def row(treadle, **peers):
    times = {"treadle": treadle, **peers}
    return Row.measured("Zen", {framework: Figures([seconds], 1.0, 1 << 20) for framework, seconds in times.items()})


def test_each_row_is_in_one_group_and_no_mean_counts_opt_level_1():
    assert sum(map(len, GROUPS.values())) == len(WORKLOADS)
    assert {name for name, each in WORKLOADS.items() if each.jit and not each.mean} == GROUPS["opt_level"].keys()


@pytest.mark.parametrize("instruction_set", report.INSTRUCTION_SETS)
def test_each_stored_result_is_of_a_row(instruction_set):
    assert set() < load_rows(RESULTS, instruction_set).keys() <= WORKLOADS.keys()


def test_a_mean_over_pytorch_ignores_faster_peers_and_says_what_it_lacks():
    results = {
        "ResNet-50": row(1, torch=8, **{ONNX_RUNTIME: 0.1}),
        "U-Net step 4x64": row(2, torch=1),
        "recommender step 512": row(1, torch=6.75),
        "CNN gradient 32x32, opt_level=1": row(1, torch=100),
    }
    lines = report.summary({"AVX2": results}, {}).splitlines()
    assert lines[2] == "| 3 of 9 whole networks, AVX2 | PyTorch | 3.00 | 6.75 | 0.50 (U-Net step 4x64) | 1 |"


def test_the_manual_is_made_from_whatever_was_measured(tmp_path):
    save_row(tmp_path, "avx2", "U-Net step 4x64", row(9, torch=9))
    save_row(tmp_path, "avx2", "MLP step 256x1024", row(0.001, torch=0.004, jax=0.002))
    save_row(tmp_path, "avx2", "U-Net step 4x64", row(2, torch=3))
    page = "Intro\n<!-- report.py: networks -->\nold\n<!-- end -->\n<!-- report.py: lazy -->\n<!-- end -->\nEnd\n"
    texts = report.blocks(tmp_path, tmp_path)
    new = report.rewritten(page, texts)
    assert "| MLP step 256x1024 |  |  |  | 1 ms | 4.00 | 2.00 (JAX) |" in new
    assert "| U-Net step 4x64 |  |  |  | 2 s | 1.50 | 1.50 (PyTorch) |" in new
    assert "| recommender step 512 |  |  |  |  |  |  |" in new
    assert "| networks, AVX2 | 2 | 1.73 | 1.75 | 1.50 (U-Net step 4x64) | 0 |" in texts["headline"]
    assert "old" not in new and new.endswith("Not measured.\n\n<!-- end -->\nEnd\n")
    assert report.rewritten(new, texts) == new
    assert [path.name for path in tmp_path.glob("*.png")] == ["speed-networks.png"]


def test_an_unknown_block_is_an_error():
    with pytest.raises(ValueError, match="no block named typo"):
        report.rewritten("<!-- report.py: typo -->\n<!-- end -->", {"summary": ""})
