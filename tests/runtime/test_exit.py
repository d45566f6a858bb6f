"""The ways in which a process ends. Effects happen, errors are told, and nothing else is said."""

import subprocess
import sys
import textwrap

import pytest


def outcome(script):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.mark.parametrize("in_parent", ["import treadle as td; td.eval(td.ones(2) + 1)", "pass"])
@pytest.mark.posix
def test_a_forked_process_finishes_its_effects(in_parent):
    printed, errors = outcome(f"""
    import multiprocessing, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    {in_parent}
    def child():
        import treadle as td
        td.jit(lambda x: td.debug_print("x is {{}}", x))(3)
        td.jit(lambda x: td.check(x > 0, "not positive"))(-1)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start(), process.join()
    """)
    assert printed == "x is 3\n"
    assert errors.count("not positive") == 1


LAST_WORDS = """
def last_words(td):
    x = td.ones((900, 900))
    print(td.linalg.det(td.eye(2) * (x @ x)[0, 0] / 450).item())
    td.jit(lambda x: td.debug_print("x is {}", x))(3)
"""


@pytest.mark.parametrize(
    "script",
    [
        "atexit.register(lambda: last_words(td)); import treadle as td",
        "atexit.register(lambda: last_words(td)); import treadle as td; td.async_eval(td.ones((900, 900)) + 1)",
        "import treadle as td; atexit.register(last_words, td)",
        "atexit.register(lambda: last_words(__import__('treadle')))",
    ],
)
def test_an_exit_handler_computes(script):
    assert outcome(f"import atexit, threading\n{LAST_WORDS}\n{script}") == ("4.0\nx is 3\n", "")


def test_a_finaliser_computes_while_the_interpreter_is_taken_apart():
    script = """
    import treadle as td
    class Model:
        def __del__(self):
            print((self.x @ self.x)[0, 0].item())
    model = Model()
    model.x = td.ones((900, 900))
    td.eval(model.x @ model.x)
    """
    assert outcome(script) == ("900.0\n", "")


@pytest.mark.parametrize("then", ["td.async_eval()", "pass"])
def test_long_work_that_an_effect_needs_is_finished(then):
    script = f"""
    import treadle as td
    show = td.jit(lambda x: td.debug_print("{{:.1f}}", x[0, 0]))
    y = td.jit(lambda x: (x + 1) @ (x + 1) @ (x + 1))(td.zeros((1500, 1500)))
    td.async_eval(y)
    show(y)
    {then}
    """
    assert outcome(script) == ("2250000.0\n", "")


@pytest.mark.posix
def test_an_effect_from_before_a_fork_happens_once():
    script = """
    import multiprocessing, warnings, treadle as td
    warnings.simplefilter("ignore", DeprecationWarning)
    td.jit(lambda x: td.debug_print("x is {}", x))(3)
    process = multiprocessing.get_context("fork").Process(target=int)
    process.start(), process.join()
    """
    assert outcome(script) == ("x is 3\n", "")
