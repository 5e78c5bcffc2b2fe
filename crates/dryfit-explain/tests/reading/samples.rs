//! Inputs to start from, and a pickler for them.

use serde_json::{Value, json};

pub const MIB: u64 = 1 << 20;

pub const LOG: &str = r#" 45%|####      | 450/1000 [01:02<02:03,  3.2it/s]
[rank1]: Traceback (most recent call last):
[rank1]:   File "/project/träin.py", line 9, in <module>
[rank1]:     loss.backward()
[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of
[rank1]: 23.50 GiB of which 1.00 GiB is free. Process 7 has 2.00 GiB memory in use. Including non-PyTorch memory,
[rank1]: this process has 20.50 GiB memory in use. 23.00 GiB allowed; Of the allocated memory 15.00 GiB is
[rank1]: allocated by PyTorch, and 5.00 GiB is reserved by PyTorch but unallocated.
{"log": "\u001b[31mRuntimeError\u001b[0m: DataLoader worker (pid 7) is killed by signal: Killed.\n"}
"#;

fn write(value: &Value, bytes: &mut Vec<u8>) {
    match value {
        Value::Null => bytes.push(b'N'),
        Value::Bool(truth) => bytes.push(if *truth { 0x88 } else { 0x89 }),
        Value::Number(number) => {
            bytes.extend([0x8a, 8]);
            bytes.extend(number.as_u64().unwrap_or(u64::MAX).to_le_bytes());
        }
        Value::String(text) => {
            bytes.push(b'X');
            bytes.extend((text.len() as u32).to_le_bytes());
            bytes.extend(text.as_bytes());
        }
        Value::Array(items) => {
            bytes.extend(b"]\x94(");
            items.iter().for_each(|item| write(item, bytes));
            bytes.push(b'e');
        }
        Value::Object(pairs) => {
            bytes.extend(b"}\x94(");
            for (key, value) in pairs {
                write(&key.as_str().into(), bytes);
                write(value, bytes);
            }
            bytes.push(b'u');
        }
    }
}

pub fn pickle(value: &Value) -> Vec<u8> {
    let mut bytes = vec![0x80, 4];
    write(value, &mut bytes);
    bytes.push(b'.');
    bytes
}

/// Each puts an event in another phase.
pub const CALLERS: [(&str, &str); 8] = [
    ("torch/nn/modules/module.py", "_apply"),
    ("net.py", "forward"),
    ("torch/autograd/__init__.py", "backward"),
    ("torch/optim/adam.py", "step"),
    ("torch/optim/optimizer.py", "zero_grad"),
    ("lib/site-packages/trainer.py", "evaluation_loop"),
    ("??", "at::_ops::cat::redispatch("),
    ("\x1b[2J.py", "<b>"),
];

pub fn event(action: &str, address: u64, size: u64, caller: usize) -> Value {
    let (file, name) = CALLERS[caller];
    let frames = json!([
        {"filename": file, "line": 3, "name": name},
        {"filename": "train.py", "line": caller, "name": "<module>"},
    ]);
    json!({"action": action, "addr": address, "size": size, "device_free": address, "frames": frames})
}

pub fn block(address: u64, size: u64, is_allocated: bool) -> Value {
    let state = if is_allocated { "active_allocated" } else { "active_pending_free" };
    json!({"address": address, "size": size, "requested_size": size, "state": state, "frames": []})
}

pub fn segment(address: u64, size: u64, is_expandable: bool, blocks: Vec<Value>) -> Value {
    json!({"address": address, "total_size": size, "is_expandable": is_expandable, "blocks": blocks})
}

pub fn snapshot(segments: Vec<Value>, trace: Vec<Value>) -> Value {
    json!({"segments": segments, "device_traces": [trace]})
}

/// A step, and then a failure. Its peak is 12 MiB.
pub fn training() -> Value {
    let mut trace = vec![event("segment_alloc", 0, 20 * MIB, 0)];
    trace.extend((0..4).map(|phase| event("alloc", 3 * MIB * phase as u64, 3 * MIB, phase)));
    trace.extend(["free_requested", "free_completed"].map(|action| event(action, 3 * MIB, 3 * MIB, 4)));
    trace.push(event("oom", MIB, 9 * MIB, 1));
    let blocks = [0, 6, 9].map(|start| block(start * MIB, 3 * MIB, true));
    snapshot(vec![segment(0, 20 * MIB, false, blocks.into())], trace)
}
