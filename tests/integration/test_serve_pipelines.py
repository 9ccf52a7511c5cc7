"""Texts and images, as the real openai client and tritonclient send them. The embedder also has TLS and a key."""

import base64
import io
import json
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import openai
import pytest
import tritonclient.grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import enginetune
from enginetune.api.pipeline import SETTINGS_FILE, PipelineKind, PipelineSettings
from enginetune.store.objects import file_digest
from tests.builders import eventually
from tests.pipelines import LABELS, LONGEST, VOCABULARY, WIDTH, write_pipeline
from tests.serving import COMMAND, PROTOCOLS, serving, tensors

KEY = "first-key"
AUTHORIZED = {"authorization": f"Bearer {KEY}"}
TEXTS = ["a very good film", "", "not the plot " * 100, "bad \N{CLAPPER BOARD}\0"]
both = pytest.mark.parametrize("protocol", PROTOCOLS)


def write_certificate(folder):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", folder / "tls.crt", "-keyout", folder / "tls.key"]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "tls.crt")


def secured(folder):
    return [f"--api-key-file={folder}/keys", f"--tls-cert={folder}/tls.crt", f"--tls-key={folder}/tls.key"]


def secure_channel(server, folder):
    return grpc.secure_channel(
        server.addresses["grpc"], grpc.ssl_channel_credentials((folder / "tls.crt").read_bytes())
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    (folder / "keys").write_bytes(f"{KEY} \r\n\r\nsecond-key\r\n".encode("utf-8-sig"))
    for kind in ("embedding", "reranking", "classification"):
        write_pipeline(folder / kind, kind)
    write_pipeline(folder / "images", "classification", images=True)
    return folder


@pytest.fixture(scope="module")
def embedder(folder):
    with serving(
        folder / "embedding", *secured(folder), verify=write_certificate(folder), headers=AUTHORIZED
    ) as server:
        yield server


@pytest.fixture
def client(embedder, folder):
    web = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=folder / "tls.crt"), trust_env=False)
    with openai.OpenAI(base_url=f"{embedder.web.base_url}/v1", api_key=KEY, http_client=web, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def reranker(folder):
    with serving(folder / "reranking") as server:
        yield server


@pytest.fixture(scope="module")
def classifiers(folder):
    with serving(folder / "classification") as texts, serving(folder / "images") as images:
        yield {"text": texts, "image": images}


def embedded(client, given, **options):
    answer = client.embeddings.create(model="tiny", input=given, **options)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data]), answer.usage.total_tokens


def assert_same(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def sentences(count):
    draw = np.random.default_rng(0)
    return [" ".join(draw.choice(VOCABULARY[4:], draw.integers(1, 60))) for _ in range(count)]


def pictures(count):
    def encoded(number):
        pixels = np.random.default_rng(number).integers(0, 255, (20 + number, 40, 3), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), ("PNG", "JPEG", "WEBP")[number % 3])
        return file.getvalue()

    return [encoded(number) for number in range(count)]


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("owner/tiny").id] == ["tiny"]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_are_the_engines(client, folder, options):
    found, tokens = embedded(client, TEXTS, user="somebody", **options)
    assert_same(found, enginetune.load(folder / "embedding").embed(TEXTS))
    assert tokens == 6 + 2 + LONGEST + 4
    assert_same(embedded(client, TEXTS[0], **options)[0], found[:1])


def test_the_most_texts_that_openai_takes_keep_their_order(client, folder):
    assert_same(embedded(client, sentences(2048))[0], enginetune.load(folder / "embedding").embed(sentences(2048)))


def test_texts_of_any_lengths_share_a_batch(folder):
    texts = ["good " * length for length in range(1, 57, 7)]
    with serving(folder / "embedding", "--batch-delay=2s") as server, ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda text: server.web.post("/v1/embeddings", json={"input": text}).json(), texts)
        found = [answer["data"][0]["embedding"] for answer in answers]
        assert server.metric("batch_rows_count") <= 2
    assert_same(found, enginetune.load(folder / "embedding").embed(texts))


def test_tokens_prompts_and_fewer_dimensions(client):
    (good, bad, prompted), _ = embedded(client, ["good", "very bad", "query: good"])
    assert_same(embedded(client, [2, 4, 3])[0], [good])
    assert_same(embedded(client, [[2, 9, 5, 3], [2, 4, 3]])[0], [bad, good])
    assert_same(embedded(client, "good", extra_body={"prompt_name": "query"})[0], [prompted])
    assert_same(embedded(client, "good", dimensions=3)[0], [good[:3] / np.linalg.norm(good[:3])])


def test_half_an_emoji_and_a_byte_order_mark_are_taken(embedder, client):
    answer = embedder.web.post("/v1/embeddings", content='{"input": "good \\ud83d"}'.encode("utf-8-sig"))
    assert_same([answer.json()["data"][0]["embedding"]], embedded(client, "good \ufffd")[0])


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"input": []}, 400, "no texts"),
        ({"input": ["a", None]}, 400, "input: give a string"),
        ({"input": [[2, 3], []]}, 400, "input: give a string"),
        ({"input": [2, 50000]}, 400, "Tokens must be 0 to 13"),
        ({"input": [2] * 65}, 400, "65 tokens. Give 1 to 64"),
        ({"input": ["a"] * 2049}, 413, "--max-rows"),
        ({"dimensions": WIDTH + 1}, 400, "embeddings have 8"),
        ({"dimensions": 0}, 400, "dimensions: should be greater than 0"),
        ({"encoding_format": "int8"}, 400, "encoding_format: should be 'float' or 'base64'"),
        ({"extra_body": {"prompt_name": "qeury"}}, 400, "no prompt named 'qeury'"),
        ({"model": "text-embedding-3-small"}, 404, "This server has 'tiny'"),
    ],
)
def test_a_bad_request_for_embeddings_is_named(client, options, status, words):
    with pytest.raises(openai.APIStatusError) as refusal:
        client.embeddings.create(**{"model": "tiny", "input": "a"} | options)
    assert (refusal.value.status_code, refusal.value.type) == (status, "invalid_request_error")
    assert words in refusal.value.body["message"]


def test_a_route_of_another_pipeline_says_what_the_model_is_for(reranker):
    assert "is for reranking" in reranker.web.post("/v1/embeddings", json={"input": "a"}).json()["error"]["message"]


def test_reranking_sorts_the_engines_scores(reranker, folder):
    scores = enginetune.load(folder / "reranking").rerank("good film", TEXTS)
    request, order = {"model": "tiny", "query": "good film", "documents": TEXTS}, np.argsort(-scores).tolist()
    answer = reranker.web.post("/v1/rerank", json=request).json()
    assert [(each["index"], each["document"]["text"]) for each in answer["results"]] == [(i, TEXTS[i]) for i in order]
    assert_same([each["relevance_score"] for each in answer["results"]], scores[order])
    assert (answer["model"], answer["usage"]["total_tokens"]) == ("tiny", 9 + 5 + LONGEST + 7)
    request |= {"documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": False}
    (best,) = reranker.web.post("/v1/rerank", json=request).json()["results"]
    assert best == {"index": order[0], "relevance_score": pytest.approx(scores.max(), abs=1e-5)}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"documents": ["a"]}, "query: field required"),
        ({"query": "a", "documents": [1]}, "documents: give each"),
        ([], "an object"),
    ],
)
def test_a_bad_request_for_reranking_is_named(reranker, body, words):
    assert words in reranker.web.post("/v1/rerank", json=body).json()["error"]["message"]


@both
def test_a_query_and_its_passages_go_as_bytes(reranker, folder, protocol):
    inputs = {"text": np.array(TEXTS, object)[:, None], "query": np.array(["good film"], object)}
    scores = reranker.infer(protocol, {name: np.frompyfunc(str.encode, 1, 1)(a) for name, a in inputs.items()})
    assert_same(scores.as_numpy("scores"), enginetune.load(folder / "reranking").rerank("good film", TEXTS))


@both
@pytest.mark.parametrize("name", ["text", "image"])
def test_texts_and_images_are_classified(classifiers, folder, protocol, name):
    given = TEXTS if name == "text" else pictures(11)
    expected = enginetune.load(folder / ("classification" if name == "text" else "images")).classify(given)
    elements = np.array([each.encode() if name == "text" else each for each in given], object)
    result = classifiers[name].infer(protocol, {name: elements})
    assert_same(result.as_numpy("probabilities"), [[each[label] for label in LABELS] for each in expected])
    assert [label.decode() for label in result.as_numpy("label")] == [next(iter(each)) for each in expected]
    assert classifiers[name].web.get("/v2/models/tiny").json()["inputs"] == [
        {"name": name, "datatype": "BYTES", "shape": [-1]}
    ]


def test_answers_have_their_own_name_whatever_the_graph_calls_its_output(tmp_path):
    folder = write_pipeline(tmp_path / "engine", "embedding")
    settings = PipelineSettings.model_validate_json((folder / SETTINGS_FILE).read_bytes())
    changed = settings.replace(kind=PipelineKind.CLASSIFICATION, activation="softmax", labels=list("abcdefgh"))
    (folder / SETTINGS_FILE).write_text(changed.to_json())
    record = json.loads((folder / "engine.json").read_text())
    record["files"][SETTINGS_FILE] = file_digest(folder / SETTINGS_FILE)
    (folder / "engine.json").write_text(json.dumps(record))
    with serving(folder) as server:
        found = server.infer("http", {"text": np.array([b"good"], object)}).as_numpy("probabilities")
        assert server.web.get("/v2/models/tiny").json()["outputs"][0]["name"] == "probabilities"
    assert_same(found[0], [enginetune.load(folder).classify("good")[label] for label in changed.labels])


def test_json_carries_images_in_base64_and_can_ask_for_all_labels(classifiers, folder):
    first, second = (base64.encodebytes(each).decode() for each in pictures(2))
    given = {"name": "any", "datatype": "BYTES", "shape": [2], "data": [first, f"data:image/jpeg;base64,{second}"]}
    body = {"inputs": [given], "outputs": [{"name": "labels"}, {"name": "probabilities"}]}
    labels, found = classifiers["image"].web.post("/v2/models/tiny/infer", json=body).json()["outputs"]
    expected = enginetune.load(folder / "images").classify(pictures(2))
    assert_same(found["data"], [each[label] for each in expected for label in labels["data"]])


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("image", {"data": ["/etc/hostname.png"]}, "Image 0 is not base64"),
        ("image", {"data": ["aGVsbG8="]}, "Cannot read image 0: it is no image"),
        ("text", {"data": [1]}, "must be strings"),
        ("text", {"data": ["a", "b"]}, "has 2 values, but its shape [1] takes 1"),
        ("text", {"data": ["a"] * 4, "shape": [2, 2]}, "give it [n] or [n, 1]"),
    ],
)
def test_bad_elements_are_named(classifiers, name, fields, words):
    body = {"inputs": [{"name": name, "datatype": "BYTES", "shape": [1]} | fields]}
    assert words in classifiers[name].web.post("/v2/models/tiny/infer", json=body).json()["error"]


def test_grpc_takes_texts_as_typed_contents(classifiers):
    request = service_pb2.ModelInferRequest(model_name="tiny", outputs=[{"name": "probabilities"}])
    request.inputs.add(name="text", datatype="BYTES", shape=[1], contents={"bytes_contents": [b"good"]})
    with grpc.insecure_channel(classifiers["text"].addresses["grpc"]) as channel:
        (found,) = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request).raw_output_contents
    expected = classifiers["text"].infer("http", {"text": np.array([b"good"], object)}).as_numpy("probabilities")
    assert found == expected.tobytes()


def test_an_image_is_no_text_and_tensors_still_work(classifiers, folder):
    with pytest.raises(InferenceServerException, match="is not UTF-8"):
        classifiers["text"].infer("grpc", {"text": np.array(pictures(1), object)})
    engine = enginetune.load(folder / "classification")
    inputs = engine.pipeline.encode(TEXTS).inputs
    for name, expected in engine.run(inputs).items():
        assert_same(classifiers["text"].infer("http", inputs).as_numpy(name), expected)


def test_only_probes_and_metrics_need_no_key(embedder, client):
    def status(method, path, authorization=""):
        return embedder.web.request(method, path, headers={"authorization": authorization}).status_code

    assert {status("GET", path) for path in ("/v2/health/live", "/v2/models/tiny/ready", "/metrics")} == {200}
    assert {status("GET", path) for path in ("/v2", "/v2/models/tiny", "/v2/models/tiny/config", "/v1/models")} == {401}
    assert {status("POST", path) for path in ("/v2/models/tiny/infer", "/v1/embeddings", "/v1/rerank")} == {401}
    keys = ["bearer second-key", "Bearer", "Bearer first", KEY]
    assert [status("GET", "/v2", key) for key in keys] == [200, 401, 401, 401]
    with pytest.raises(openai.AuthenticationError, match="The key is wrong"):
        embedded(client.with_options(api_key="other"), "a")
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://{embedder.addresses['http']}/v2/health/live", trust_env=False)


def test_grpc_has_tls_and_needs_the_key(embedder, client, folder):
    inputs = tensors("grpc", {"text": np.array([b"good"], object)})
    address, root = embedder.addresses["grpc"], str(folder / "tls.crt")
    with tritonclient.grpc.InferenceServerClient(address, ssl=True, root_certificates=root) as secure:
        assert secure.is_server_ready()
        found = secure.infer("tiny", inputs, headers=AUTHORIZED, parameters={"prompt_name": "query"})
        assert_same(found.as_numpy("embeddings"), embedded(client, "query: good")[0])
        for call in (lambda: secure.infer("tiny", inputs), lambda: secure.get_model_metadata("tiny")):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()


def test_new_keys_and_certificates_need_no_restart(tmp_path):
    def status(context, key):
        try:
            with httpx.Client(verify=context, trust_env=False, headers={"authorization": f"Bearer {key}"}) as web:
                return web.get(server.web.base_url.join("/v2")).status_code
        except httpx.ConnectError:
            return None

    (tmp_path / "keys").write_text(KEY)
    old = write_certificate(tmp_path)
    with serving(write_pipeline(tmp_path / "engine"), *secured(tmp_path)) as server:
        (tmp_path / "keys").write_text("")
        eventually(lambda: status(old, KEY) == 200 and "what was read before stays" in server.log.read_text())
        (tmp_path / "keys").write_text("next-key")
        new = write_certificate(tmp_path)
        eventually(lambda: status(new, "next-key") == 200)
        assert (status(new, KEY), status(old, "next-key")) == (401, None)
        with secure_channel(server, tmp_path) as channel:
            statuses = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            assert next(statuses).status == health_pb2.HealthCheckResponse.SERVING
            server.process.terminate()
            assert [each.status for each in statuses] == [health_pb2.HealthCheckResponse.NOT_SERVING]
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tls-cert=keys"], "give both, or neither"),
        (["--tls-cert=keys", "--tls-key=keys"], "are not a certificate and its private key"),
        (["--api-key-file=absent"], "cannot read absent: No such file"),
        (["--api-key-file=embedding/engine.json"], "must hold one key on each line"),
    ],
)
def test_a_bad_key_or_certificate_is_named_before_the_engine_is_read(folder, flags, words):
    command = [*COMMAND, "./absent", "--http-port=0", "--grpc-port=0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 2
    assert words in done.stderr
