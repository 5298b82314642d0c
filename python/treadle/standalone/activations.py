"""What the stand-alone GEMMs apply to their products."""

from .formula import Value

GLU_BLOCK = 32
GEGLU_LIMIT, GEGLU_SLOPE = 7.0, 1.702


def squared_relu(x: Value) -> Value:
    positive = x.apply("relu")
    return positive * positive


def in_blocks(x: Value, size: int) -> Value:
    batch, rows, columns = x.dims
    if columns % size != 0:
        raise ValueError(f"a gated activation needs a multiple of {size} columns, but there are {columns}")
    return x.reshape(batch, rows, columns // size, size)


def as_matrix(x: Value) -> Value:
    return x.reshape(x.dims[0], x.dims[1], x.dims[2] * x.dims[3])


def halves(x: Value) -> tuple[Value, Value]:
    """The even and the odd blocks of columns, each [batch, rows, blocks, GLU_BLOCK]."""
    pairs = in_blocks(x, 2 * GLU_BLOCK)
    return pairs.slice(3, 0, GLU_BLOCK), pairs.slice(3, GLU_BLOCK, 2 * GLU_BLOCK)


def is_geglu(name: str) -> bool:
    if name.removeprefix("d") not in ("swiglu", "geglu"):
        raise ValueError(f"act_func is {name!r}, but must be 'swiglu' or 'geglu', or for a gradient 'd' and that")
    return name.endswith("geglu")


def glu_factors(gate: Value, value: Value, geglu: bool) -> tuple[Value, Value]:
    if not geglu:
        return gate.apply("swish"), value
    held = value.apply("min", GEGLU_LIMIT).apply("max", -GEGLU_LIMIT)
    return gate.apply("min", GEGLU_LIMIT).apply("swish", swish_beta=GEGLU_SLOPE), held + 1


def glu_gradients(upstream: Value, gate: Value, value: Value, geglu: bool) -> tuple[Value, Value]:
    """Of the gate and of the value."""
    opening, passed = glu_factors(gate, value, geglu)
    of_gate = (upstream * passed).apply("swish_backward", gate * GEGLU_SLOPE if geglu else gate)
    if not geglu:
        return of_gate, upstream * opening
    return of_gate.where(gate <= GEGLU_LIMIT, 0), (upstream * opening).where(value.apply("abs") <= GEGLU_LIMIT, 0)
