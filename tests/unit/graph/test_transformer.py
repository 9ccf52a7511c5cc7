import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.unit.graph.networks import CPU, HEADS, Encoder, error, operators, recipe, rewrite, rewriter, run, sentences

RANGED = {"tokens": {"min": 2, "opt": 8, "max": 20}}
STYLES = ["eager", "sdpa", "operator", "bmm", "causal"]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("pack", "attention"), [(0, "MultiHeadAttention"), (1, "Attention")])
def test_every_spelling_fuses_and_honours_its_mask_at_any_length(prepare, cache, style, pack, attention):
    model = prepare(Encoder(style).model(), dims=RANGED)
    path = rewrite(model, recipe(fuse_transformer=1, pack_projections=pack), cache).path

    fused = [node for node in onnx.load(path).graph.node if node.op_type == attention and node.domain]
    assert [onnx.helper.get_node_attr_value(node, "num_heads") for node in fused] == [HEADS, HEADS]
    counts = operators(path)
    assert counts["BiasGelu"] + counts["FastGelu"] == 2
    assert counts["SkipLayerNormalization"] >= 3
    assert not {"Softmax", "Transpose", "Reshape", "Erf", "Tanh", "ReduceMean"} & set(counts)
    for inputs in (sentences(3, 2), sentences(1, 13), sentences(2, 20)):
        assert error(run(path, inputs), run(model.path, inputs)) < 1e-5


@pytest.mark.parametrize("style", STYLES)
def test_on_a_cpu_not_even_the_runtime_fuses_a_residual_into_its_norm(prepare, cache, tmp_path, style):
    model = prepare(Encoder(style).model(), dims={"tokens": 8})
    path = rewrite(model, recipe(device=CPU, pin_dimensions=1, fuse_transformer=1, pack_projections=1), cache).path
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    counts = operators(options.optimized_model_filepath)
    assert (counts["Attention"], counts["LayerNormalization"], counts["SkipLayerNormalization"]) == (2, 4, 0)
    assert error(run(path, sentences(2, 8)), run(model.path, sentences(2, 8))) < 1e-5


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("options", [{}, {"pack_projections": 1}])
def test_a_row_with_no_visible_key_gets_the_originals_answer(prepare, cache, style, options):
    model = prepare(Encoder(style).model(), dims=RANGED)
    inputs = sentences(2, 8)
    inputs["mask"][1] = 0

    got = run(rewrite(model, recipe(fuse_transformer=1, **options), cache).path, inputs)

    assert error(got, run(model.path, inputs)) < 1e-5


def domains_of_attention(path):
    return [node.domain for node in onnx.load(path).graph.node if "Attention" in node.op_type]


@pytest.mark.parametrize("style", [*STYLES, "relative"])
def test_int8_takes_the_standard_attention_which_honours_any_mask(prepare, cache, style):
    model = prepare(Encoder(style).model(), dims=RANGED)
    wanted = recipe("int8", device=CPU, fuse_transformer=1)
    every = [node.name for node in rewriter(model, cache).lowering(wanted).stage.load().graph]
    lowered, exact = (rewrite(model, each, cache).path for each in (wanted, wanted.replace(keep=tuple(every))))
    hidden = sentences(2, 8)
    hidden["mask"][1] = 0

    assert domains_of_attention(lowered) == domains_of_attention(exact) == ["", ""]
    for inputs in (sentences(3, 2), sentences(1, 13), hidden):
        assert error(run(exact, inputs), run(model.path, inputs)) < 1e-5
        assert error(run(lowered, inputs), run(model.path, inputs)) < 0.05


@pytest.mark.parametrize(("longest", "domain"), [(512, ""), (513, "com.microsoft")])
def test_long_attention_without_a_mask_keeps_its_tiled_kernel(prepare, cache, longest, domain):
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        unmasked (float[batch, tokens, 16] x) => (float[batch, tokens, 16] y) <int64[4] heads = {0, 0, 2, 8},
                                                                               int64[3] rows = {0, 0, 16}> {
            a = MatMul(x, w) split = Reshape(a, heads) q = Transpose<perm = [0, 2, 1, 3]>(split)
            k = Transpose<perm = [0, 2, 3, 1]>(split) scores = MatMul(q, k) shares = Softmax<axis = -1>(scores)
            mixed = MatMul(shares, q) back = Transpose<perm = [0, 2, 1, 3]>(mixed) merged = Reshape(back, rows)
            y = MatMul(merged, v)}""")
    random = np.random.default_rng(0)
    for name in "wv":  # Of 1,024 bytes, which is the least that is saved in a file of its own.
        graph.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.2, (16, 16)).astype("f4"), name))
    model = prepare(graph, dims={"tokens": {"min": 2, "opt": 8, "max": longest}})
    kept = next(node.name for node in onnx.load(model.path).graph.node if node.output == ["y"])
    path = rewrite(model, recipe("int8", device=CPU, keep=(kept,), fuse_transformer=1), cache).path
    inputs = {"x": random.normal(size=(2, 9, 16)).astype("f4")}

    assert domains_of_attention(path) == [domain]
    assert error(run(path, inputs), run(model.path, inputs)) < 0.05


def test_a_bias_that_is_added_while_the_heads_are_merged_is_kept(prepare, cache):
    model = prepare(Encoder("relative").model(), dims=RANGED)
    path = rewrite(model, recipe(fuse_transformer=1), cache).path

    assert (operators(path)["Softmax"], operators(path)["MultiHeadAttention"]) == (0, 2)
    for inputs in (sentences(3, 2), sentences(1, 13)):
        assert error(run(path, inputs), run(model.path, inputs)) < 1e-5


def test_attention_whose_weights_are_an_output_is_left_alone(prepare, cache):
    graph = Encoder("eager").model()
    weights = next(node.output[0] for node in graph.graph.node if node.op_type == "Softmax")
    graph.graph.output.append(onnx.helper.make_tensor_value_info(weights, 1, ["batch", HEADS, "tokens", "tokens"]))

    counts = operators(rewrite(prepare(graph, dims=RANGED), recipe(fuse_transformer=1), cache).path)

    assert (counts["Softmax"], counts["MultiHeadAttention"]) == (1, 1)


@pytest.mark.parametrize("axis", [0, 1])
def test_heads_stay_merged_around_a_softmax_over_another_axis(prepare, cache, axis):
    graph = Encoder("bmm").model()
    next(node for node in graph.graph.node if node.op_type == "Softmax").attribute[0].i = axis
    model = prepare(graph, dims={"batch": 2, "tokens": 8})
    path = rewrite(model, recipe(fuse_transformer=1), cache).path

    assert (operators(path)["Softmax"], operators(path)["MultiHeadAttention"]) == (1, 1)
    assert error(run(path, sentences(2, 8)), run(model.path, sentences(2, 8))) < 1e-5


@pytest.mark.parametrize("style", STYLES)
def test_pinning_every_axis_leaves_no_shape_arithmetic(prepare, cache, style):
    model = prepare(Encoder(style).model(), dims={"tokens": 8})
    path = rewrite(model, recipe(pin_dimensions=1, batch_size=3), cache).path

    assert not {"Shape", "Slice", "Concat", "Range"} & set(operators(path))
    assert [dim.dim_value for dim in onnx.load(path).graph.output[0].type.tensor_type.shape.dim] == [3, 8, 32]
    assert error(run(path, sentences(3, 8)), run(model.path, sentences(3, 8))) < 1e-5


def test_a_ranged_axis_stays_dynamic_and_a_gpu_makes_its_own_sizes(prepare, cache):
    model = prepare(Encoder("sdpa").model(), dims=RANGED)
    wanted = recipe(pin_dimensions=1, fuse_transformer=1)
    on_gpu, on_cpu = (rewrite(model, each, cache).path for each in (wanted, wanted.replace(device=CPU)))

    assert operators(on_gpu)["Range"] == operators(on_cpu)["Range"] + 1
    for inputs in (sentences(2, 3), sentences(2, 17)):
        assert error(run(on_gpu, inputs), run(model.path, inputs)) < 1e-5


def test_a_graph_for_tensorrt_has_standard_operators_only(prepare, cache):
    model = prepare(Encoder("eager").model(), dims=RANGED)
    path = rewrite(model, recipe("fp16", fuse_transformer=1), cache, "tensorrt").path

    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert operators(path)["LayerNormalization"] == 4
