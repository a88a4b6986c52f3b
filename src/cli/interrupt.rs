//! Ctrl-C and other requests to stop: tidies up, then lets the signal end the program.

use crate::cli::terminal;
use crate::files::{Draft, OutFile};
use crate::front_end;
use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use std::{fs, process, thread};

/// A signal handler may do little more than set a number, so a thread looks at it this often.
const POLL: Duration = Duration::from_millis(50);
/// How long to wait for a terminal that takes no output.
const PATIENCE: Duration = Duration::from_secs(1);

/// The signal that has arrived, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
static UNFINISHED: Mutex<Option<PathBuf>> = Mutex::new(None);

pub fn watch() -> Result<()> {
    for signal in signals() {
        signal_hook::flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
    }
    thread::Builder::new().name("interrupt".into()).spawn(|| {
        loop {
            thread::sleep(POLL);
            stop_if_asked();
        }
    })?;
    Ok(())
}

pub fn stop_if_asked() {
    drop(unfinished_file());
}

/// Runs brief work that makes and removes a temporary file, with no signal taking effect meanwhile.
pub fn deferred<T>(work: impl FnOnce() -> T) -> T {
    let _held = unfinished_file();
    work()
}

/// Writes a file completely or not at all, through an error, a full disk or a signal.
pub fn write_whole(
    out: &OutFile,
    fill: impl FnOnce(&Draft<'_>) -> front_end::Result<()>,
) -> Result<()> {
    let mut unfinished = unfinished_file();
    let draft = out.begin()?;
    *unfinished = Some(draft.path().into());
    drop(unfinished);

    let filled = fill(&draft);
    let mut unfinished = unfinished_file();
    *unfinished = None;
    Ok(filled.and_then(|()| draft.commit())?)
}

/// The file that a signal removes. No signal takes effect while this is held, and if one has
/// already arrived, this does not return.
fn unfinished_file() -> MutexGuard<'static, Option<PathBuf>> {
    let mut file = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
    let signal = SIGNAL.load(Ordering::SeqCst) as c_int;
    if signal == 0 {
        return file;
    }
    if let Some(path) = file.take() {
        let _ = fs::remove_file(path);
    }
    let (cleared, wait) = mpsc::channel();
    drop(thread::Builder::new().spawn(move || {
        terminal::clear_progress();
        cleared.send(())
    }));
    let _ = wait.recv_timeout(PATIENCE);
    // A shell leaves its loop only if the signal itself ended the program.
    let _ = signal_hook::low_level::emulate_default_handler(signal);
    process::exit(128 + signal)
}

/// Leaves out those that the caller has turned off, as `nohup` does.
#[cfg(unix)]
fn signals() -> Vec<c_int> {
    // SAFETY: ignoring a signal installs no code. Passing `ulimit -f` now fails like a full disk.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    let is_ignored = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    [SIGINT, SIGTERM, libc::SIGHUP].into_iter().filter(|&signal| !is_ignored(signal)).collect()
}

#[cfg(not(unix))]
fn signals() -> Vec<c_int> {
    vec![SIGINT, SIGTERM]
}
