"""The graphs of the dense GEMMs. X is A times B transposed, both with their block scales."""

import treadle
from treadle.api_base import Declaration

from .activations import as_matrix, halves, squared_relu
from .formula import Value
from .operands import Operands


class _Gemm(Operands):
    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration)
        a = self.dequantized(self.matrix("a"), "sfa", 2)
        b = self.dequantized(self.matrix("b", (2, 1, 0)), "sfb", 1)
        product = self.graph.matmul(a.tensor, b.tensor).set_data_type(treadle.data_type.FLOAT)
        self.x = Value(self.graph, product, [*a.dims[:2], b.dims[2]])
        if getattr(self.given, "alpha", 1) != 1:
            self.x = self.x * self.given.alpha

    def finish(self, name: str, result: Value) -> None:
        self.write_result(name, f"sf{name}", result)
        if self.has("amax"):
            self.write_flat("amax", result.reduce("AMAX", 0, 1, 2))


def amax(declaration: Declaration) -> None:
    """c = X, and its largest magnitude."""
    gemm = _Gemm(declaration)
    gemm.finish("c", gemm.x)


def swiglu(declaration: Declaration) -> None:
    """ab12 = alpha X, with blocks of 32 values and 32 gates in turn; c = value silu(gate)."""
    gemm = _Gemm(declaration)
    gemm.write("ab12", gemm.x)
    value, gate = halves(gemm.x)
    gemm.finish("c", as_matrix(value * gate.apply("swish")))


def srelu(declaration: Declaration) -> None:
    """c = alpha X; d = prob relu(c)^2."""
    gemm = _Gemm(declaration)
    gemm.write("c", gemm.x)
    gemm.finish("d", squared_relu(gemm.x) * gemm.matrix("prob"))


def dsrelu(declaration: Declaration) -> None:
    """d = 2 c prob relu(alpha X); dprob is the sum along each row of c relu(alpha X)^2."""
    gemm = _Gemm(declaration)
    upstream = gemm.matrix("c")
    gemm.write("dprob", (squared_relu(gemm.x) * upstream).reduce("ADD", 2))
    gemm.finish("d", gemm.x.apply("relu") * upstream * (gemm.matrix("prob") * 2))
