"""`dryfit explain`. The work is done in Rust, and torch is never imported."""
