"""New processes that skip the slow imports: they are forked from a server that has made those once."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

# Neither rrl, nor the libraries that read environment variables on import.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "gymnasium", "matplotlib.figure", "pyarrow.compute", "h5py"])


def _run(arguments, variables, folder, output):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for number in (1, 2) if output else ():
        os.dup2(os.open(Path(output, str(number)), os.O_WRONLY | os.O_CREAT), number)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def start_forked(*arguments, variables=None, output=None):
    """Like `python script.py ...` or `python -m module ...`, in a process group of its own."""
    arguments = [list(map(str, arguments)), dict(variables or os.environ), Path.cwd(), output]
    (process := CONTEXT.Process(target=_run, args=arguments)).start()
    return process


def run_forked(*arguments, **variables):
    """Waits for it, with these environment variables added."""
    with tempfile.TemporaryDirectory() as output:
        process = start_forked(*arguments, variables=os.environ | variables, output=output)
        process.join(240)
        process.kill()
        return CompletedProcess(arguments, process.exitcode, *(Path(output, name).read_text() for name in "12"))
