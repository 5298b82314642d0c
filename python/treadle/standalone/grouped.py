"""The graphs of the grouped GEMMs. X is each expert's rows of A times its B transposed, with their block scales."""

import math
from typing import Any

import treadle
from treadle.api_base import Declaration

from . import activations
from .formula import FLOAT, Value, row_major
from .groups import Groups
from .operands import TILED, Operands, element_type, scale_type

BFLOAT16 = treadle.data_type.BFLOAT16
HADAMARD_BLOCK = 16


class _GroupedGemm(Operands):
    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration)
        self.groups = Groups(declaration, "padded_offsets")
        a = self.dequantized(self.matrix("a"), "sfa", 2)
        b = self._weights(a.dims[2])
        self.group = self.groups.group_of(self.groups.index(1, a.dims[1]))
        self.is_routed = self.group.apply("cmp_lt", self.groups.count)
        product = self.graph.moe_grouped_matmul(a.tensor, b.tensor, self.groups.bounds.tensor)
        self.x = Value(self.graph, product.set_data_type(FLOAT), [*a.dims[:2], b.dims[2]])

    def _weights(self, depth: int) -> Value:
        if self.has("b") == self.has("b_dtype"):
            raise ValueError("give the weights either as one tensor or as pointers with b_dtype")
        if self.has("b"):
            return self.dequantized(self.matrix("b", (2, 1, 0)), "sfb", 1)
        if self.given.b_major not in ("k", "n"):
            raise ValueError(f"b_major is 'k' or 'n', not {self.given.b_major!r}")
        columns = self.given.b_shape[0] if self.has("b_shape") else self.given.n
        dims = [self.groups.count, depth, columns]
        strides = [depth * columns, 1, depth] if self.given.b_major == "k" else [depth * columns, columns, 1]
        data = self._stacked("b_ptrs", dims, strides, element_type(self.given.b_dtype))
        type_ = scale_type(self.declaration.layout("sfa").dtype)
        scales = self._stacked("sfb_ptrs", *self.tiled_layout(dims, 1), type_)
        return self.scaled(Value(self.graph, data, dims), scales.set_reordering_type(TILED), 1)

    def _stacked(self, name: str, dims: list[int], strides: list[int], type_: Any) -> treadle.tensor:
        pointers = self.groups.pointers(name)
        return self.graph.stack_pointers(pointers).set_dim(dims).set_stride(strides).set_data_type(type_)

    def of_expert(self, name: str) -> Value | float:
        return self.groups.pick(self.flat(name, self.groups.count, 1, 1), self.group) if self.has(name) else 1

    def prob(self) -> Value | float:
        return self.matrix("prob") if self.has("prob") else 1

    def bias(self) -> Value:
        return self.groups.pick(self.matrix("bias", (1, 2, 0)), self.group)

    def linear(self) -> Value:
        """c = alpha X + bias."""
        c = self.x * self.of_expert("alpha")
        c = c + self.bias() if self.has("bias") else c
        self.write("c", c)
        return c

    def glu(self) -> Value:
        geglu = activations.is_geglu(getattr(self.given, "act_func", "swiglu"))
        opening, passed = activations.glu_factors(*activations.halves(self.linear()), geglu)
        return activations.as_matrix(opening * passed * _per_row(self.prob()))

    def routed(self, value: Value) -> Value:
        """The product leaves out the rows past the last group, so that later kernels would read stale workspace."""
        return value.where(
            self.is_routed.reshape(*self.is_routed.dims, 1) if len(value.dims) == 4 else self.is_routed, 0
        )

    def finish(self, name: str, result: Value, *amax_parts: Value) -> None:
        result = self.routed(result)
        self.write_result(name, "sfd_row", result)
        if self.is_quantized("d_col", "sfd_col"):
            self._write_columns(result)
        if self.has("amax"):
            largest = [self._largest(part) for part in amax_parts or [result]]
            self.write_flat("amax", largest[0].join(largest[1], 1) if amax_parts else largest[0])
        if self.has("dbias"):
            ones, bounds = self.is_routed.cast(BFLOAT16).tensor, self.groups.bounds.tensor
            sums = self.graph.moe_grouped_matmul_bwd(result.cast(BFLOAT16).tensor, ones, bounds)
            dims = [self.groups.count, 1, result.dims[2]]
            self.declaration.bind("dbias", sums, dims)

    def _largest(self, part: Value) -> Value:
        of_rows = part.reduce("AMAX", *range(2, len(part.dims))).reshape(*self.group.dims)
        return self.groups.largest(of_rows, self.group)

    def _write_columns(self, result: Value) -> None:
        if not self.given.discrete_col_sfd:
            return self.write_result("d_col", "sfd_col", result, 1)
        type_ = scale_type(self.declaration.layout("sfd_col").dtype)
        scales = self.write_quantized("d_col", result, 1)
        scales.tensor.set_data_type(type_)
        tiles = self.groups.tile_scales(scales, self.given.sf_vec_size)
        strides = [math.prod(tiles.dims), tiles.dims[2], 1]
        self.declaration.bind("sfd_col", tiles.tensor, tiles.dims, strides, type_)


def _per_row(value: Value | float) -> Value | float:
    """For work on blocks of columns, which has one more axis."""
    return value.reshape(*value.dims, 1) if isinstance(value, Value) else value


def quant(declaration: Declaration) -> None:
    """d = prob alpha X; or, with a bias, alpha X + prob bias."""
    gemm = _GroupedGemm(declaration)
    scaled = gemm.x * gemm.of_expert("alpha")
    gemm.finish("d", scaled + gemm.bias() * gemm.prob() if gemm.has("bias") else scaled * gemm.prob())


def glu(declaration: Declaration) -> None:
    """c = alpha X + bias, with blocks of 32 gates and 32 values in turn; d = prob act_func(gate, value)."""
    gemm = _GroupedGemm(declaration)
    gemm.finish("d", gemm.glu())


def glu_hadamard(declaration: Declaration) -> None:
    """The grouped GLU, rounded to bf16, with each 16 columns then times the Hadamard matrix of ones and minus ones."""
    gemm = _GroupedGemm(declaration)
    if gemm.has("hadamard"):
        raise NotImplementedError("the transform is always by Sylvester's matrix, so hadamard must be None")
    rounded = gemm.glu().cast(BFLOAT16)
    gemm.finish("d", rounded.apply("hadamard", block_size=HADAMARD_BLOCK))


def srelu(declaration: Declaration) -> None:
    """c = alpha X + bias; d = prob relu(c)^2."""
    gemm = _GroupedGemm(declaration)
    gemm.finish("d", activations.squared_relu(gemm.linear()) * gemm.prob())


def dglu(declaration: Declaration) -> None:
    """The gradients of the grouped GLU at beta c, for the upstream gradient alpha^2 X. GeGLU takes neither factor."""
    gemm = _GroupedGemm(declaration)
    geglu = activations.is_geglu(getattr(gemm.given, "act_func", "dswiglu"))
    upstream, (gate, value) = gemm.x, activations.halves(gemm.matrix("c"))
    if not geglu:
        alpha, beta = gemm.of_expert("alpha"), _per_row(gemm.of_expert("beta"))
        upstream, gate, value = upstream * alpha * alpha, gate * beta, value * beta
    upstream = activations.in_blocks(upstream, activations.GLU_BLOCK)
    opening, passed = activations.glu_factors(gate, value, geglu)
    gemm.write("dprob", gemm.routed(upstream * opening * passed).reduce("ADD", 2, 3).reshape(*gemm.group.dims))
    of_gate, of_value = activations.glu_gradients(upstream * _per_row(gemm.prob()), gate, value, geglu)
    gemm.finish("d_row", activations.as_matrix(of_gate.join(of_value, 3)), of_gate, of_value)


def dsrelu(declaration: Declaration) -> None:
    """With x = alpha^2 X: d = 2 c prob relu(x); dprob is the sum along each row of c relu(x)^2."""
    gemm = _GroupedGemm(declaration)
    alpha, upstream = gemm.of_expert("alpha"), gemm.matrix("c")
    positive = (gemm.x * alpha * alpha).apply("relu")
    gemm.write("dprob", gemm.routed(positive * positive * upstream).reduce("ADD", 2))
    gemm.finish("d_row", positive * upstream * gemm.prob() * 2)


def wgrad(declaration: Declaration) -> None:
    """For each expert, its columns of A times its rows of B. Each expert's scales are tiled on their own."""
    operands, groups, graph = Operands(declaration), Groups(declaration, "offsets"), declaration.graph
    size = operands.given.sf_vec_size

    def factor(name: str, order: tuple[int, int, int]) -> Value:
        data, layout = operands.matrix(name, order), declaration.layout(f"sf{name}")
        dims = [1, 1, math.prod(layout.shape)]
        memory = Value(graph, declaration.read(f"sf{name}", dims, type_=scale_type(layout.dtype)), dims)
        scales = groups.read_scales(memory, data.dims[2], math.ceil(data.dims[1] / size), size)
        result = operands.scaled(data, scales.tensor, 1)
        result.tensor.set_data_type(BFLOAT16)
        return result

    a, b = factor("a", (2, 1, 0)), factor("b", (2, 0, 1))
    dims = [groups.count, a.dims[2], b.dims[2]]
    product = graph.moe_grouped_matmul_bwd(b.tensor, a.tensor, groups.bounds.tensor)
    result = Value(graph, row_major(product, dims).set_data_type(FLOAT), dims)
    for name in filter(operands.has, ("global_scale_a", "global_scale_b")):
        result = result * operands.flat(name, groups.count, 1, 1)
    if operands.has("wgrad") and not operands.has("wgrad_ptrs"):
        strides = declaration.layout("wgrad").stride
        if operands.given.accumulate_on_output:
            result = result + Value(graph, declaration.read("wgrad", dims, strides), dims)
        declaration.bind("wgrad", result.apply("identity").tensor, dims, strides)
        return
    expert = declaration.layout("wgrad_expert") if operands.has("wgrad_expert") else None
    type_ = expert.dtype if expert else operands.given.wgrad_dtype
    strides = [dims[1] * dims[2], *(expert.stride if expert else (dims[2], 1))]
    pointers = groups.pointers("wgrad_ptrs")
    if operands.given.accumulate_on_output:
        result = result + Value(
            graph, graph.stack_pointers(pointers).set_dim(dims).set_stride(strides).set_data_type(type_), dims
        )
    graph.unstack_pointers(result.cast(type_).tensor.set_dim(dims).set_stride(strides), pointers)
