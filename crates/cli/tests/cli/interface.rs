//! What needs no device: usage, colour, and the generated documents.

use std::process::Command;

use testkit::run;

use crate::support::{PROGRAM, json, text, ucma};

#[test]
fn a_wrong_command_line_exits_with_2_and_names_the_cause() {
    for (arguments, cause) in [
        ("ping", "HOST"),
        ("ping 192.0.2", "four numbers"),
        ("ping --listen --count 0", "from 1"),
        ("ping --listen --size 1,024", "4K"),
        ("ping --listen --timeout 0", "above 0"),
        ("ping --listen --quiet", "cannot be used with"),
        ("bench --listen --test read", "cannot be used with"),
        ("bench --test speed", "latency"),
        ("bench --depth 513", "512"),
        ("selftest --source 192.0.2.1", "needs a HOST"),
        ("selftest host --device rxe0", "cannot be used with"),
        ("doctor fe80::1", "needs its interface"),
    ] {
        let output = run(&mut ucma(arguments));
        assert_eq!((output.status.code(), &*output.stdout), (Some(2), ""), "{arguments}");
        assert!(output.stderr.contains(cause), "{arguments}: {}", output.stderr);
        assert_eq!(json(arguments).fails(2, cause).one("error")["kind"], "usage");
    }
}

#[test]
fn a_choice_is_taken_as_people_type_it() {
    let script = run(&mut ucma("completions bash")).success().stdout;
    assert_eq!(run(ucma("completions").arg(" Bash\r")).success().stdout, script);
    assert!(run(ucma("doctor --device absent --color").arg("ALWAYS ")).stdout.contains('\x1b'));

    // The list is taken, so the complaint is about what follows it.
    let output = run(ucma("bench").args(["--test", "Latency, write", "--depth", "0"]));
    assert!(output.stderr.contains("'--depth <N>'"), "{}", output.stderr);
}

#[test]
fn colour_is_for_terminals_unless_asked_for() {
    const DOCTOR: &str = "doctor --device absent";
    let is_coloured = |command: &mut Command| run(command).stdout.contains('\x1b');
    let on_terminal = |no_color: &str| {
        let mut script = Command::new("script");
        script.args(["-qc", &format!("'{PROGRAM}' {DOCTOR}"), "/dev/null"]);
        is_coloured(script.env_clear().envs([("TERM", "xterm"), ("NO_COLOR", no_color)]))
    };
    assert!(on_terminal(""));
    assert!(!on_terminal("1"));
    assert!(!is_coloured(&mut ucma(DOCTOR)));
    assert!(is_coloured(&mut ucma(&format!("{DOCTOR} --color always"))));
    assert!(!is_coloured(&mut ucma(&format!("{DOCTOR} --color always --json"))));
}

#[test]
fn bash_completes_a_flag() {
    let script = run(&mut ucma("completions bash")).success().stdout;
    assert_eq!(text(&json("completions bash").exits(0).one("completions")["text"]), script);
    let complete = "COMP_WORDS=(ucma bench --bu); COMP_CWORD=2; _ucma ucma --bu bench; echo $COMPREPLY";
    let output = run(Command::new("bash").args(["-c", &format!("{script}\n{complete}")])).success();
    assert_eq!(output.stdout, "--busy-poll\n");
}

#[test]
fn every_flag_is_in_the_manual_page_and_the_docs() {
    let listing = run(&mut ucma("--list-interface")).success().stdout;
    assert!(listing.contains("\nucma ping --timeout <TIME> short=-t default=10s\n"), "{listing}");
    let manual = text(&json("manual").exits(0).one("manual")["text"]).replace("\\-", "-");
    let docs = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/cli.md")).unwrap();
    for flag in listing.split_whitespace().filter(|word| word.starts_with("--")) {
        assert!(manual.contains(flag), "the manual page lacks {flag}");
        assert!(docs.contains(flag), "docs/cli.md lacks {flag}");
    }
}

#[test]
fn results_that_cannot_be_written_are_a_failure() {
    let output = run(Command::new("sh").args(["-c", r#""$0" manual > /dev/full"#, PROGRAM]));
    assert_eq!(output.status.code(), Some(1));
    assert!(output.stderr.contains("cannot write the results"), "{}", output.stderr);
}
