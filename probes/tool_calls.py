"""Does a base model that is tuned with LoRA on chats with tools call a tool and stop, wherever it is loaded?

    python probes/tool_calls.py [--model HuggingFaceTB/SmolLM2-135M] [--steps 48]

It trains on made-up chats, exports, and asks about towns that were not in them: in plain transformers, and in
llama.cpp's `llama-server`, which must be on the PATH. Each applies the exported template itself.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from urllib.request import Request, urlopen

from transformers import AutoModelForCausalLM, AutoTokenizer

import plimsoll
from measuring import print_table, use_test_support
from plimsoll.cli.main import main as command

use_test_support()
from support.processes import free_port  # noqa: E402
from support.runs import write_jsonl  # noqa: E402

TRAINED = ("Oslo", "Lagos", "Lima", "Cork", "Kiel", "Porto", "Busan", "Durban", "Genoa", "Perth", "Boston", "Malmo")
UNSEEN = ("Dover", "Naples", "Osaka")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High tide.", "parameters": PARAMETERS}}]
MOST_TOKENS = 60


def question(port: str) -> list[dict]:
    return [{"role": "user", "content": f"When is high tide in {port}?"}]


def chat(port: str, hour: int) -> dict:
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": f"{hour}:00"},
        {"role": "assistant", "content": f"At {hour}:00."},
    ]
    return {"messages": question(port) + turns, "tools": TOOLS}


def in_transformers(folder: str) -> Iterator[tuple[str, str, bool]]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for port in UNSEEN:
        prompt = tokenizer.apply_chat_template(question(port), TOOLS, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**prompt, max_new_tokens=MOST_TOKENS, do_sample=False)[0, prompt.input_ids.shape[1] :]
        yield port, tokenizer.decode(new, skip_special_tokens=True), len(new) < MOST_TOKENS


@contextmanager
def llama_server(file: str) -> Iterator[str]:
    port = free_port()
    words = ["llama-server", "--model", file, "--jinja", "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def post(url: str, **body: object) -> dict:
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
        return json.load(response)


def in_llama_cpp(file: str) -> Iterator[tuple[str, str, bool]]:
    with llama_server(file) as url:
        for port in UNSEEN:
            prompt = post(f"{url}/apply-template", messages=question(port), tools=TOOLS)["prompt"]
            answer = post(f"{url}/completion", prompt=prompt, n_predict=MOST_TOKENS, temperature=0)
            yield port, answer["content"], answer["stop_type"] == "eos"


def calls_the_tool(reply: str) -> bool:
    with suppress(ValueError):
        call = json.loads(reply.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
        return call["name"] == "tide" and call["arguments"].keys() == {"port"}
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=48)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        data = write_jsonl("chats.jsonl", [chat(TRAINED[n % len(TRAINED)], n % 23) for n in range(args.steps)])
        plimsoll.train(model=args.model, data=data, chat_template="chatml", lora_rank=16, lr=1e-3, out="run")
        assert command(["export", "run", "--merge", "--out", "merged"]) == 0
        assert command(["export", "run", "--out", "model.gguf"]) == 0
        answers = {"transformers": list(in_transformers("merged")), "llama.cpp": list(in_llama_cpp("model.gguf"))}
    rows = [
        (where, port, repr(reply), calls_the_tool(reply), has_stopped)
        for where, replies in answers.items()
        for port, reply, has_stopped in replies
    ]
    print_table(["In", "Asked about", "Reply", "A call", "Stopped"], rows)
    assert all(calls and stops for *_, calls, stops in rows)


if __name__ == "__main__":
    main()
