"""`dryfit scan`: its flags, and finding a tokenizer's files. The scan itself is in Rust."""
