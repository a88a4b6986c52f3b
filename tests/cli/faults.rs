//! A closed pipe, a full disk and signals.
#![cfg(target_os = "linux")]

use crate::process::{attnscope, attnscope_after, exits, fails};
use crate::sandbox::Sandbox;
use crate::tensors::Tensor;
use libc::{SIGCONT, SIGHUP, SIGINT, SIGSTOP, SIGTERM, c_int};
use std::fs::{self, File};
use std::io::{self, PipeWriter, Read};
use std::os::fd::FromRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Output, Stdio};
use std::ptr::{null, null_mut};

fn closed_pipe() -> PipeWriter {
    io::pipe().unwrap().1
}

/// Holds `in.npz`, with this many queries and keys.
fn with_tokens(tokens: usize) -> Sandbox {
    let sandbox = Sandbox::new();
    let zeros = Tensor::f32(&[tokens, 1], vec![0.0; tokens]);
    sandbox.save("in.npz", &["q", "k", "v"].map(|name| (name, zeros.clone())));
    sandbox
}

#[test]
fn no_command_minds_closed_pipes() {
    let sandbox = with_tokens(3);
    for (status, line) in [
        (0, "--help"),
        (0, "demo --backend reference"),
        (0, "devices"),
        (0, "run in.npz --keep-first 1 --backend reference --out result.npz"),
        (0, "softmax --values 1,2 --backend reference"),
        (0, "stream in.npz --backend reference"),
        (0, "report in.npz --backend reference"),
        (0, "validate in.npz --kernel rows/1"),
        (0, "bench --case softmax --queries 1 --keys 4 --runs 1 --json"),
        (2, "run absent.npz"),
        (2, "valdate"),
    ] {
        exits(status, attnscope(&sandbox, line).stdout(closed_pipe()).stderr(closed_pipe()));
    }
    assert_eq!(sandbox.files(), ["in.npz", "report.html", "result.npz"]);
    sandbox.load("result.npz")["entropy"].assert_is(&[3], &[3f64.ln(); 3], 1e-6);

    let mut command = attnscope(&sandbox, "run in.npz --backend reference");
    assert_eq!(exits(0, command.stdout(closed_pipe())).stderr, "");
}

#[test]
fn a_full_standard_output_is_an_error() {
    let sandbox = with_tokens(3);
    for line in ["--help", "run in.npz --backend reference"] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        fails(attnscope(&sandbox, line).stdout(full), &["standard output", "No space"]);
    }
}

/// The shell's limit on file size stands in for a full disk.
#[test]
fn a_full_disk_keeps_the_old_file() {
    for (command, out) in [("run", "a.npz"), ("stream", "a.safetensors"), ("report", "a.html")] {
        let sandbox = with_tokens(256);
        fs::write(sandbox.path(out), "earlier").unwrap();
        let line = format!("{command} in.npz --backend reference --out {out}");
        fails(&mut attnscope_after("ulimit -f 1", &sandbox, &line), &[out, "too large"]);
        assert_eq!(fs::read(sandbox.path(out)).unwrap(), b"earlier");
        assert_eq!(sandbox.files(), [out, "in.npz"]);
    }
}

/// Sets what `signal` does, since whatever runs the tests may have turned it off.
fn spawn(command: &mut Command, signal: c_int, action: libc::sighandler_t) -> Child {
    // SAFETY: `signal` may be called between fork and exec, and the action is no handler.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, action);
            Ok(())
        })
    };
    command.spawn().unwrap()
}

fn send(child: &Child, signal: c_int) {
    // SAFETY: it takes no pointers, and the child has not been waited for, so the id is its own.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

/// Freezes a run while its temporary file has data, and then sends `signal`.
fn signal_while_writing(out: &str, signal: c_int, action: libc::sighandler_t) -> (Sandbox, Output) {
    for _ in 0..50 {
        let sandbox = with_tokens(1024);
        fs::write(sandbox.path(out), "earlier").unwrap();
        let is_writing = || {
            let has_data = |name| fs::metadata(sandbox.path(name)).is_ok_and(|x| x.len() > 0);
            sandbox.files().iter().any(|name| name.starts_with('.') && has_data(name))
        };
        let mut command = attnscope(&sandbox, "run in.npz --stats weights --backend reference -o");
        command.arg(out).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = spawn(&mut command, signal, action);
        while child.try_wait().unwrap().is_none() {
            if is_writing() {
                send(&child, SIGSTOP);
                // SAFETY: zeros are a valid `siginfo_t`. WNOWAIT leaves the child to `Child`.
                unsafe {
                    let states = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT;
                    libc::waitid(libc::P_PID, child.id(), &mut std::mem::zeroed(), states);
                }
                let is_caught = is_writing();
                send(&child, signal);
                send(&child, SIGCONT);
                let output = child.wait_with_output().unwrap();
                if is_caught {
                    return (sandbox, output);
                }
                break;
            }
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }
    panic!("no run was caught while it wrote");
}

#[test]
fn a_signal_while_writing_keeps_the_old_file() {
    for (signal, out) in [(SIGINT, "a.npz"), (SIGTERM, "a.safetensors"), (SIGHUP, "a.npz")] {
        let (sandbox, output) = signal_while_writing(out, signal, libc::SIG_DFL);
        assert_eq!((output.status.signal(), &output.stderr[..]), (Some(signal), &b""[..]));
        assert_eq!(sandbox.files(), [out, "in.npz"]);
        // A signal that comes during the rename itself finds the new file whole.
        if fs::read(sandbox.path(out)).unwrap() != b"earlier" {
            assert_eq!(sandbox.load(out)["weights"].values.len(), 1 << 20);
        }
    }
}

#[test]
fn a_run_under_nohup_goes_on() {
    let (sandbox, output) = signal_while_writing("a.npz", SIGHUP, libc::SIG_IGN);
    assert!(output.status.success());
    assert_eq!(sandbox.load("a.npz")["weights"].values, vec![1.0 / 1024.0; 1 << 20]);
}

#[test]
fn ctrl_c_clears_the_progress_bar() {
    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: null is allowed for the last three, and the two new descriptors have no other owner.
    let [mut screen, terminal] = unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut terminal, null_mut(), null(), null()), 0);
        [screen, terminal].map(|descriptor| File::from_raw_fd(descriptor))
    };
    let sandbox = with_tokens(8192);
    let mut command = attnscope(&sandbox, "report in.npz --backend reference");
    let mut child = spawn(command.env("TERM", "xterm").stderr(terminal), SIGINT, libc::SIG_DFL);
    drop(command);
    screen.read_exact(&mut [0]).unwrap();
    send(&child, SIGINT);
    assert_eq!(child.wait().unwrap().signal(), Some(SIGINT));

    // Once it has given all its text, a terminal with no program on it gives an error.
    let mut shown = Vec::new();
    screen.read_to_end(&mut shown).unwrap_err();
    let shown = String::from_utf8_lossy(&shown);
    assert!(shown.contains("0/1") && !shown.contains('\n'), "{shown:?}");
    assert!(shown.ends_with("\r\x1b[2K"), "{shown:?}");
    assert_eq!(sandbox.files(), ["in.npz"]);
}
