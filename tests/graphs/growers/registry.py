"""The table of growers, and what they share."""

GROWERS = {}


def grows(*ops):
    def register(grow):
        GROWERS.update({op: lambda r, op=op: grow(r, op) for op in ops})
        return grow

    return register


def with_dims(shape, build):
    """For an op whose output dims the program must set."""
    return lambda *tensors, **settings: build(*tensors, **settings).set_dim(shape)


def method(r, name, *leading, **attributes):
    return lambda *tensors, **settings: getattr(r.graph, name)(*leading, *tensors, **attributes, **settings)


def add_packing(r, *arguments, **settings):
    """For the ops whose graphs hold booleans as bits."""
    r.add(*arguments, **settings)
    r.packs_masks = True
