"""Teaches a served model to write even token ids. It makes the calls that slime makes.

python examples/rl_loop.py --model-path MODEL --url http://127.0.0.1:30000
"""

import argparse
import json
import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

GROUP, ROLLOUTS, NEW_TOKENS, PROMPT = "trainer", 32, 8, [1, 2, 3]
calls = ThreadPoolExecutor(1)  # The server answers some calls only once the trainer has acted.


def call(url, path, **body):
    key = {"Authorization": f"Bearer {os.environ.get('ADMIN_API_KEY', '')}"}
    data = None if path in ("server_info", "flush_cache") else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(f"{url}/{path}", data, key)) as response:
        return response.read() if path == "flush_cache" else json.load(response)


def form_group(url, backend):
    """The trainer is rank 0 of a group beside its own, which all of the server's ranks join."""
    size = 1 + len(call(url, "server_info")["ranks"])
    store = dist.TCPStore("127.0.0.1", 0, size, is_master=True, wait_for_workers=False)
    place = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1}
    group = {"group_name": GROUP, "world_size": size, "backend": backend}
    joined = calls.submit(call, url, "init_weights_update_group", **place, **group)
    own_store, timeout = dist.PrefixStore(GROUP, store), c10d.default_pg_timeout
    formed, _ = c10d._new_process_group_helper(
        size, 0, [], dist.Backend(backend), own_store, GROUP, timeout=timeout
    )
    c10d._world.pg_group_ranks[formed] = {rank: rank for rank in range(size)}
    joined.result()
    return formed


def announce(url, tensors, **fields):
    """Start an update. The caller then broadcasts `tensors`, and waits for the result."""
    return calls.submit(
        call,
        url,
        "update_weights_from_distributed",
        names=list(tensors),
        dtypes=[str(one.dtype).removeprefix("torch.") for one in tensors.values()],
        shapes=[list(one.shape) for one in tensors.values()],
        group_name=GROUP,
        **fields,
    )


def send_weights(url, group, model, version):
    call(url, "pause_generation")
    call(url, "flush_cache")
    named = list(model.state_dict().items())
    for start in range(0, len(named), 16):
        bucket = dict(named[start : start + 16])
        updated = announce(url, bucket, weight_version=version, flush_cache=False)
        for tensor in bucket.values():
            dist.broadcast(tensor, 0, group=group)
        updated.result()
    call(url, "continue_generation")


def train_on_rollouts(url, model, optimizer):
    """One step of REINFORCE."""
    params = {"n": ROLLOUTS, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    rollouts = call(url, "generate", input_ids=PROMPT, sampling_params=params, return_logprob=True)
    ids = torch.tensor([PROMPT + one["output_ids"] for one in rollouts], device=model.device)
    outputs = ids[:, len(PROMPT) :]
    logits = model(ids).logits[:, len(PROMPT) - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(2, outputs[..., None])[..., 0]
    rewards = (outputs % 2 == 0).float()
    optimizer.zero_grad()
    (-(rewards - rewards.mean()) * logprobs).mean().backward()
    optimizer.step()
    served = [[entry[0] for entry in one["meta_info"]["output_token_logprobs"]] for one in rollouts]
    return {
        "weight_version": rollouts[0]["meta_info"]["weight_version"],
        "reward": rewards.mean().item(),
        "largest_logprob_gap": (logprobs.cpu() - torch.tensor(served)).abs().max().item(),
    }


def main():
    from transformers import AutoModelForCausalLM

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", required=True)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--device", default="cpu", help="a GPU must be none of the server's")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model_path, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.to(options.device).parameters(), options.learning_rate)
    group = form_group(options.url, "gloo" if options.device == "cpu" else "nccl")
    for version in range(10):
        send_weights(options.url, group, model, str(version))
        print(json.dumps(train_on_rollouts(options.url, model, optimizer)), flush=True)
    call(options.url, "destroy_weights_update_group", group_name=GROUP)


if __name__ == "__main__":
    main()
