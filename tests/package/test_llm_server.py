"""examples/llm_server, through OpenAI's client, against plain transformers."""

import contextlib
import functools
import gzip
import json
import os
import runpy
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tokenizers
import torch
import transformers
from programs import FULL, IS_FULL, LANEWAY, ROOT, laneway_run, run
from servers import Server, wait_until

SERVER = ROOT / "examples/llm_server/server.py"
COMPLETIONS = "/v1/completions"
CHATS = "/v1/chat/completions"
TEMPLATE = """{% if messages[0].role == 'assistant' %}{{ raise_exception('the user must begin') }}{% endif -%}
{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor -%}
{% if add_generation_prompt %}assistant: {% endif %}"""
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "A mixture-of-experts layer sends each token",
    "Übersetze ins Englische: Der frühe Vogel fängt den Wurm.\n",
    "1, 1, 2, 3, 5, 8,",
]


def make_model(folder, family="granitemoe", **options):
    """A tiny random model, with a token for each byte."""
    letters = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": len(letters)}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 3}
    usual = {"initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | usual | options)
    torch.manual_seed(1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny model"), num_local_experts=8, tie_word_embeddings=True)


def start(target, model, *options, dtype="float32"):
    return Server(*laneway_run(target), sys.executable, SERVER, "--model", model, "--dtype", dtype, *options)


@pytest.fixture(scope="module")
def server(target, tiny):
    with start(target, tiny, "--ranks", 4, "--batch", 2, "--queue", 12, "--rebalance", 5) as started:
        yield started


def client_of(server):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0)


def complete(server, prompt, **options):
    client = client_of(server)
    return client.completions.create(
        model=client.models.list().data[0].id, prompt=prompt, **{"temperature": 0} | options
    )


def text_of(server, prompt, **options):
    return complete(server, prompt, **options).choices[0].text


def check_greedy(server, model, prompts, length):
    def streamed(prompt):
        *parts, last = complete(server, prompt, max_tokens=length, stream=True, stream_options={"include_usage": True})
        return "".join(part.choices[0].text for part in parts), last.usage.completion_tokens

    with ThreadPoolExecutor(len(prompts)) as clients:
        found = list(clients.map(streamed, prompts))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for prompt, answer in zip(prompts, found, strict=True):
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
        made = plain.generate(tokens, max_new_tokens=length, do_sample=False)[0, tokens.shape[1] :]
        print(repr(prompt), answer)
        assert answer == (tokenizer.decode(made, skip_special_tokens=True), len(made))


def test_greedy_text_is_that_of_transformers(server, tiny):
    # Alone, it leaves three ranks without work. Together, they exceed the batch, and one takes two prefills.
    check_greedy(server, tiny, PROMPTS[:1], 12)
    check_greedy(server, tiny, [*PROMPTS, *(prompt[:-3] for prompt in PROMPTS), "long " * 130], 12)
    assert all(f"layer {layer} of experts has replicas" in server.printed() for layer in range(2))


def test_in_bfloat16_it_chooses_as_transformers_does(target, tmp_path):
    """Rounding may decide a near tie either way, so transformers judges each token after the server's earlier ones."""
    if target == "emulator" and not IS_FULL:
        pytest.skip("it needs ./dev packages --full")
    model = make_model(tmp_path, num_local_experts=8, initializer_range=0.15)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).float()
    # Each token comes back as its own letter, and the one that has no text never wins.
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Fuse()
    plain.lm_head.weight.data[0] = 0
    for part in (tokenizer, plain):
        part.save_pretrained(model)
    with start(target, model, "--ranks", 2, "--rebalance", 3, dtype="bfloat16") as server:
        with ThreadPoolExecutor() as clients:
            answers = [
                answer
                for _ in range(2)
                for answer in clients.map(lambda prompt: (prompt, text_of(server, prompt, max_tokens=16)), PROMPTS)
            ]
        assert "of experts has replicas" in server.printed()
    shortfalls = []
    for prompt, text in answers:
        asked, made = tokenizer(prompt).input_ids, tokenizer.convert_tokens_to_ids(list(text))
        assert len(made) == 16
        logits = plain(torch.tensor([asked + made])).logits[0, len(asked) - 1 : -1].detach()
        shortfalls += ((logits.amax(1) - logits[range(16), made]) / logits.std(1)).tolist()
    print(f"{shortfalls.count(0)} of {len(shortfalls)} are the best; the worst is {max(shortfalls):.3f} deviations off")
    assert shortfalls.count(0) >= 0.9 * len(shortfalls)
    assert max(shortfalls) < 0.5


def test_sampling_stops_and_usage(server):
    whole = complete(server, PROMPTS[0], max_tokens=24)
    text = whole.choices[0].text
    assert (whole.choices[0].finish_reason, whole.usage.prompt_tokens, whole.usage.total_tokens) == ("length", 24, 48)
    stop = text[6:9]
    parts = [part.choices[0] for part in complete(server, PROMPTS[0], max_tokens=24, stop=["never", stop], stream=True)]
    assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (text[: text.index(stop)], "stop")
    sampled = [text_of(server, PROMPTS[0], max_tokens=8, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    for options in ({"temperature": 2, "top_p": 0}, {"temperature": 1e-320}):
        assert text_of(server, [PROMPTS[0]], max_tokens=24, **options) == text


def check_chat(server, model):
    messages = [{"role": "system", "content": "Be {{ brief }}."}, {"role": "user", "content": "Grüß\ndich"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    made = plain.generate(tokens, max_new_tokens=12, do_sample=False)
    text = tokenizer.decode(made[0, tokens.shape[1] :], skip_special_tokens=True)

    chat = functools.partial(client_of(server).chat.completions.create, model="any", temperature=0)
    whole = chat(messages=messages, max_tokens=12)
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (text, tokens.shape[1])
    messages[1]["content"] = [{"type": "text", "text": line} for line in ("Grüß", "dich")]
    *parts, last = chat(
        messages=messages, max_completion_tokens=12, stream=True, stream_options={"include_usage": True}
    )
    deltas = [part.choices[0].delta for part in parts]
    assert ("".join(delta.content for delta in deltas), last.usage) == (text, whole.usage)
    assert [delta.role for delta in deltas[:2]] == ["assistant", None]


def test_a_chat_is_that_of_transformers(server, tiny):
    check_chat(server, tiny)
    for sent, words in (([], "messages"), ([{"role": "assistant", "content": "a"}], "the user must begin")):
        status, answer = server.ask(CHATS, {"messages": sent})
        assert (status, words in answer["error"]["message"]) == (400, True), answer


def test_ignore_eos_goes_past_the_end(tmp_path):
    model = make_model(tmp_path, num_local_experts=4, eos_token_id=list(range(257)))
    with start("emulator", model, "--ranks", 1, "--context", 32) as server:
        for ignore, expected in ((False, ("stop", 1)), (True, ("length", 32 - 19))):
            answer = server.ask(CHATS, {"messages": [{"role": "user", "content": "a"}], "ignore_eos": ignore})[1]
            assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == expected


def test_bad_requests_are_named_and_stall_nobody(server):
    before = text_of(server, [5, 6, 7], max_tokens=4)
    server.begin(COMPLETIONS, {"prompt": "abc"}, missing=3).close()
    for body, status, words in (
        (b"", 400, "not JSON"),
        (b'{"prompt": "\xff"}', 400, "not JSON"),
        (b'{"prompt": "\\ud800"}', 400, "surrogates"),
        (b"[" * 200_000, 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ({}, 400, "prompt"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": ["a", "b"]}, 400, "prompt"),
        ({"prompt": [1, 257]}, 400, "from 0 to 256"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "a" * 2040}, 400, "context of 2048"),
        ({"prompt": "a", "n": 2}, 400, "n: "),
        ({"prompt": "a", "logprobs": 1}, 400, "logprobs"),
        ({"prompt": "a" * 2**20}, 413, "limit"),
    ):
        found, answer = server.ask(COMPLETIONS, body)
        assert (found, words in answer["error"]["message"]) == (status, True), answer
    assert text_of(server, [5, 6, 7], max_tokens=4) == before


@pytest.mark.parametrize("route", [COMPLETIONS, CHATS, "/health", "/mistyped"])
def test_no_route_holds_more_than_its_limits(server, route):
    before = server.peak_mib()
    expected = {"/health": 405, "/mistyped": 404}.get(route)
    assert server.ask(route, gzip.compress(bytes(200 << 20), 1), Content_Encoding="gzip")[0] == (expected or 415)
    assert server.ask(route, b"{}", X_Long="a" * 5000)[0] == 400
    wrong = [None] * 200_000
    for body in ({"prompt": wrong}, {"messages": wrong}, {"messages": [{"role": "user", "content": wrong}]}):
        assert server.ask(route, json.dumps(body, separators=(",", ":")))[0] == (expected or 400)
    assert server.peak_mib() < before + 64


def test_slow_clients_starve_nobody(server):
    with contextlib.ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(b"GET /health ")
        large = {"prompt": "a" * 100_000}
        for _ in range(32):
            stack.enter_context(server.begin(COMPLETIONS, large, missing=3))
        wait_until(lambda: server.ask(COMPLETIONS, large)[0] == 429, 8)
        assert complete(server, "a", max_tokens=1).usage.completion_tokens == 1
    wait_until(lambda: server.ask(COMPLETIONS, large)[0] == 400)


@FULL
def test_clients_that_stall_are_sent_away(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=90) as in_headers:
        in_headers.sendall(b"GET /health ")
        with server.begin(COMPLETIONS, {"prompt": "a"}, missing=3) as in_body:
            assert in_body.recv(1024).startswith(b"HTTP/1.1 408")
        assert in_headers.recv(1024) == b""


def test_a_full_queue_answers_429_and_abandoned_requests_leave_it(server):
    def requests():
        return server.ask("/health")[1]["requests"]

    os.kill(server.ranks()[1], signal.SIGSTOP)
    clients = [
        server.begin(COMPLETIONS, {"prompt": "a", "max_tokens": 2000, "stream": at % 2 == 0}) for at in range(12)
    ]
    wait_until(lambda: requests() == 12)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        text_of(server, "a")
    for client in clients:
        client.close()
    wait_until(lambda: requests() == 0)
    os.kill(server.ranks()[1], signal.SIGCONT)
    assert complete(server, PROMPTS[0], max_tokens=3).usage.completion_tokens == 3


def test_ctrl_c_answers_and_ends_every_rank(server):
    """It is the last to use this server."""
    os.kill(server.ranks()[1], signal.SIGSTOP)
    with ThreadPoolExecutor() as clients:
        waiting = clients.submit(server.ask, COMPLETIONS, {"prompt": "a"})
        wait_until(lambda: server.ask("/health")[1]["requests"] == 1)
        server.press_ctrl_c()
        assert waiting.result()[0] == 503
    assert server.exit_status() == 0
    assert "Traceback" not in server.printed()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"num_local_experts": 5, "sliding_window": 8}),
        pytest.param("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0]}, marks=FULL),
        pytest.param("olmoe", {"num_experts": 4}, marks=FULL),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_families_and_the_death_of_a_rank(tmp_path, family, options):
    model = make_model(tmp_path, family, **options)
    with Server(ROOT / "dev", "llm-server", "--emulate", "--model", model, "--ranks", 2) as server:
        check_greedy(server, model, PROMPTS, 6)
        os.kill(server.ranks()[1], signal.SIGKILL)
        assert server.exit_status() == 1
        assert server.printed().endswith("llm_server: rank 1 has ended.\n")


def test_a_model_that_cannot_be_split_says_why(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    assert "must be one of granitemoe" in run(sys.executable, SERVER, "--model", tmp_path, succeeds=False)


def test_a_recorded_trace_and_the_shipped_one_run_in_the_benchmark(tiny, tmp_path, monkeypatch):
    record = f'"$0" "$1" "$2" "$3" --layer 1 --tokens 64 --context 16 >{tmp_path}/trace.csv'
    run("sh", "-c", record, sys.executable, SERVER.with_name("record_routing.py"), tiny, ROOT / "LICENSE")
    for trace, shape in ((tmp_path / "trace.csv", (3, 8)), (ROOT / "traces/granite3-1b.csv", (8, 32))):
        options = ["--emulate", "--json", "--ranks", "2", "--tokens", "32", "--hidden", "64"]
        result = json.loads(run(*LANEWAY, "bench", "--routing", trace, *options).splitlines()[-1])
        assert (result["topk"], result["experts"], result["verified"]) == (*shape, True)
    # This process has imported PyTorch already, which takes most of the time.
    words = ["record", tiny, ROOT / "LICENSE", "--folder", tmp_path / "all", "--tokens", 64, "--context", 16]
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    runpy.run_path(str(SERVER.with_name("record_routing.py")), run_name="__main__")
    first, second = ((tmp_path / f"all/LICENSE-layer0{layer}.csv").read_text() for layer in range(2))
    assert second == (tmp_path / "trace.csv").read_text()
    assert first.splitlines()[2:] != second.splitlines()[2:]


@FULL
def test_the_default_model_on_four_ranks():
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    with Server(ROOT / "dev", "llm-server", "--emulate", "--rebalance", 4) as server:
        check_greedy(server, model, PROMPTS, 32)
        check_chat(server, model)
