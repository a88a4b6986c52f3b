//! Help, and command lines that cannot be parsed.

use crate::sandbox::{Sandbox, assert_mentions};

#[test]
fn help_has_an_example_for_every_command() {
    let sandbox = Sandbox::new();
    let overview = sandbox.exits(0, "--help");
    assert_mentions(&overview.stdout, &["Exit status"]);
    for command in ["demo", "devices", "run", "softmax", "stream", "report", "validate", "bench"] {
        assert!(!overview.row(command).is_empty(), "`{command}` has no summary");
        let help = sandbox.exits(0, &format!("{command} --help")).stdout;
        let (_, examples) = help.split_once("\nExample").expect(&help);
        assert_mentions(examples, &[&format!("attnscope {command}")]);
    }
}

#[test]
fn usage_errors_give_status_2() {
    let sandbox = Sandbox::new();
    assert_mentions(&sandbox.exits(2, "").stderr, &["Usage:"]);
    sandbox.refuses("valdate", &["'validate'"]);
    sandbox.refuses("run", &["INPUT"]);
    sandbox.refuses("softmax", &["INPUT"]);
    sandbox.refuses("demo --causal", &["--causal"]);
}
