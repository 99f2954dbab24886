"""`%load_ext workbench` and its cell magics, `%%nvprof` and `%%cuda`."""

import ast
import keyword
import shlex
import sys
from contextlib import suppress

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from workbench.profiling import profile
from workbench.profiling.cupti import load_cupti
from workbench.runtime import compiler
from workbench.runtime.lab import Kernel
from workbench.runtime.lab_build import NoCompilerError


def load_ipython_extension(shell: InteractiveShell) -> None:
    def nvprof(line: str, cell: str) -> None:
        """%%nvprof [NAME]: runs the cell, shows where the time went, and keeps that as NAME."""
        name = line.partition("#")[0].strip()
        if name and (not name.isidentifier() or keyword.iskeyword(name)):
            raise UsageError(f"%%nvprof takes one variable name or nothing, not {name!r}")
        result = None
        try:
            with profile() as result:
                value = _run(shell, cell)
            if value is not None and not cell.rstrip().endswith(";"):
                display(value)
        finally:
            if result is not None:  # what ran before an error or Ctrl-C is still worth seeing
                if name:
                    shell.user_ns[name] = result
                display(result)

    def cuda(line: str, cell: str) -> None:
        """%%cuda [KERNEL ...] [MACRO=VALUE ...]: makes each kernel a function of the same name."""
        try:
            words = shlex.split(line, comments=True)
            defines = dict(word.removeprefix("-D").split("=", 1) for word in words if "=" in word)
            names = [word for word in words if "=" not in word] or compiler.signatures(cell)
            for name in [*names] or [None]:
                kernel = Kernel(f"\n{cell}", name, defines)  # the cell's first line is this magic
                shell.user_ns[kernel.short_name] = kernel
                print(*kernel.warnings, kernel, sep="\n")
        except ValueError as error:
            raise UsageError(error) from None
        except NoCompilerError as error:  # a notebook's other cells can still run
            print(f"Not compiled. {error}", file=sys.stderr)

    shell.register_magic_function(nvprof, "cell")
    shell.register_magic_function(cuda, "cell")
    if sys.platform == "linux":
        with suppress(RuntimeError):  # now, so that it hears of NVTX ranges; %%nvprof complains
            load_cupti()


def _run(shell: InteractiveShell, cell: str) -> object:
    """Runs a cell in the user's namespace, and returns the value of its last expression."""
    source = shell.transform_cell(cell)
    filename = shell.compile.cache(source, shell.execution_count)  # lets tracebacks quote the cell
    tree = ast.parse(source, filename)
    last: ast.expr = ast.Constant(None, lineno=1, col_offset=0)
    if tree.body and isinstance(statement := tree.body[-1], ast.Expr):
        last = statement.value
        tree.body.pop()
    scopes = shell.user_global_ns, shell.user_ns
    exec(compile(tree, filename, "exec"), *scopes)
    return eval(compile(ast.Expression(last), filename, "eval"), *scopes)
