"""§3.1: layers and stacks. A layer is judged against its own sub-layers, and a stack against its own layers."""

from attnspec.diagnose import wiring as why
from attnspec.rules import NotApplicable, clause


@clause("layer.order", paper="3.1", why=why.order)
def test_each_sub_layer_reads_the_last_ones_result(layer):
    """Each sub-layer gets the result of the one before it."""
    assert all(why.reads_x(sublayer) for sublayer in layer.sublayers)


@clause("layer.residual", paper="3.1", why=why.residual)
def test_each_sub_layer_has_a_residual(layer):
    """Each sub-layer's output is added to its input: x + Sublayer(x)."""
    assert all(why.adds_x(sublayer) for sublayer in layer.sublayers)


@clause("layer.norm", paper="3.1", why=why.norms)
def test_the_norm_follows_the_sum(layer):
    """The sum is then normalised: LayerNorm(x + Sublayer(x))."""
    if len(layer.sublayers) == 1 and not layer.sublayers[0].norms:
        raise NotApplicable  # a lone attention with its residual: the norm may be its caller's job
    assert all(sublayer.norm_after and sublayer.normed_from is None for sublayer in layer.sublayers)


@clause("layer.one-norm", paper="3.1", why=why.extra_norms)
def test_there_is_no_other_norm(layer):
    """A layer has one norm for each sub-layer, and no other."""
    assert not layer.extra_norms


@clause("stack.chained", paper="3.1", why=why.chain)
def test_each_layer_feeds_the_next(stack):
    """Each layer's output is the next one's input, and the last one's is the stack's output."""
    assert all(joint == "direct" for joint, _ in stack.joints)


@clause("stack.own-parameters", paper="3.3", why=why.shared)
def test_no_two_sub_layers_share_parameters(stack):
    """Every attention, feed-forward and norm has parameters of its own."""
    sublayers = [sublayer for layer in stack.layers for sublayer in layer.sublayers]
    weights = [s.weights for s in sublayers] + [norm for s in sublayers for norm in {norm for norm, _ in s.norms}]
    weights = [each for each in weights if each]
    if any(layer.parallel for layer in stack.layers):
        weights = [s.weights for s in sublayers]  # sub-layers side by side may read one norm's output
    assert len(set(weights)) == len(weights)


@clause("stack.no-final-norm", paper="3.1", why=why.final_norm)
def test_a_stack_ends_with_its_last_layer(stack):
    """There is no further norm after the last layer."""
    assert stack.final_norm is None


@clause("stack.cross-attention", paper="3.2.3", why=why.memory)
def test_each_decoder_layer_attends_to_the_encoder(stack):
    """Every decoder layer has a sub-layer whose keys and values come from the encoder stack's output."""
    if not stack.needs_memory:
        raise NotApplicable
    crossed = [any(s.kind == "cross-attention" for s in layer.sublayers) for layer in stack.layers]
    assert any(crossed) if stack.layers[0].flat else all(crossed)  # written out, its first layers may be an encoder's
    assert all(reads_the_encoder for _, reads_the_encoder in stack.memory)
