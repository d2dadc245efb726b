"""§3.1: layers and stacks. A layer is judged against its own sub-layers, and a stack against its own layers."""

from attnspec.paper.tolerance import assert_close
from attnspec.rules import NotApplicable, clause


@clause("layer.order", paper="3.1")
def test_each_sub_layer_reads_the_last_ones_result(layer):
    """Each sub-layer gets the result of the one before it."""
    for sublayer in layer.sublayers:
        assert not sublayer.outputs_beside, f"{len(sublayer.outputs_beside) + 1} sub-layers read one input."
        assert_close(sublayer.input, sublayer.x, f"The {sublayer.kind}'s input")


@clause("layer.residual", paper="3.1", overall=True)
def test_each_sub_layer_has_a_residual(layer):
    """Each sub-layer's output is added to its input: x + Sublayer(x)."""
    for sublayer in layer.sublayers:
        assert sublayer.residual, f"Nothing is added to the {sublayer.kind}'s output."
        assert not sublayer.places.adapter, f"A further network changes the {sublayer.kind}'s output."
        assert sublayer.output.shape == sublayer.x.shape, (
            f"Its shape is {sublayer.output.shape}, not {sublayer.x.shape}."
        )
        assert_close(sublayer.residual.sum, sublayer.x + sublayer.output, f"The {sublayer.kind}'s sum")


@clause("layer.norm", paper="3.1", overall=True)
def test_the_norm_follows_the_sum(layer):
    """The sum is then normalised: LayerNorm(x + Sublayer(x))."""
    if len(layer.sublayers) == 1 and not layer.sublayers[0].has_norm:
        raise NotApplicable  # a lone attention with its residual: the norm may be its caller's job
    for sublayer in layer.sublayers:
        assert sublayer.has_norm_after_sum, f"No norm follows the {sublayer.kind}'s sum."


@clause("layer.one-norm", paper="3.1")
def test_there_is_no_other_norm(layer):
    """A layer has one norm for each sub-layer, and no other."""
    assert not layer.extra_norms, f"It has {len(layer.extra_norms)} more."


@clause("stack.chained", paper="3.1")
def test_each_layer_feeds_the_next(stack):
    """Each layer's output is the next one's input, and the last one's is the stack's output."""
    for number, output in enumerate(stack.outputs, 1):
        assert output.fate == "passed on", f"The output of layer {number} is {output.fate}."


@clause("stack.own-parameters", paper="3.3")
def test_no_two_sub_layers_share_parameters(stack):
    """Every attention, feed-forward and norm has parameters of its own."""
    sublayers = [sublayer for layer in stack.layers for sublayer in layer.sublayers]
    uses = [sublayer.parameters for sublayer in sublayers if sublayer.parameters]
    for layer in stack.layers:
        norms = [sublayer.norm_parameters for sublayer in layer.sublayers if sublayer.norm_parameters]
        uses += set(norms) if layer.is_parallel else norms  # sub-layers side by side may read one norm's output
    assert len(set(uses)) == len(uses), f"{len(set(uses))} sets of parameters serve in {len(uses)} places."


@clause("stack.no-final-norm", paper="3.1")
def test_a_stack_ends_with_its_last_layer(stack):
    """There is no further norm after the last layer."""
    assert stack.final_norm is None


@clause("stack.cross-attention", paper="3.2.3")
def test_each_decoder_layer_attends_to_the_encoder(stack):
    """Every decoder layer has a sub-layer whose keys and values come from the encoder stack's output."""
    if not stack.is_decoder:
        raise NotApplicable
    attends = [any(sublayer.kind == "cross-attention" for sublayer in layer.sublayers) for layer in stack.layers]
    # Where one method holds all the layers, the first of them may be an encoder's.
    assert any(attends) if stack.is_written_out else all(attends), f"{sum(attends)} of {len(attends)} layers have one."
    wrong = sum(not memory.is_encoders_output for memory in stack.memories)
    assert not wrong, f"{wrong} of {len(stack.memories)} are computed from something else."
