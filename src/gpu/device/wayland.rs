//! Keeps libwayland from printing an error on a machine with no desktop.
//!
//! Mesa's device-select layer asks the Wayland compositor which GPU it uses whenever Vulkan's adapters
//! are listed. Where there is no folder to look for one in, libwayland prints "error:
//! XDG_RUNTIME_DIR is invalid or not set", and the listing goes on unharmed.

use std::ffi::{c_char, c_void};
use std::path::Path;
use std::{env, mem, sync::Once};

/// Takes a format and a `va_list`.
type LogHandler = extern "C" fn(*const c_char, *mut c_void);

extern "C" fn say_nothing(_: *const c_char, _: *mut c_void) {}

/// Turns libwayland's log off if no compositor can be reached, when it has nothing else to tell.
/// Setting a variable for the layer would do too, but that is unsound in a program with threads.
pub fn silence_without_desktop() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let is_path = |name| env::var_os(name).is_some_and(|value| Path::new(&value).is_absolute());
        let has_socket = env::var_os("WAYLAND_SOCKET").is_some();
        if has_socket || is_path("XDG_RUNTIME_DIR") || is_path("WAYLAND_DISPLAY") {
            return;
        }
        // SAFETY: the names end in NUL, both results are checked, and the type is that of
        // wayland-client-core.h. The library is never closed, so it keeps the handler.
        unsafe {
            let library = libc::dlopen(c"libwayland-client.so.0".as_ptr(), libc::RTLD_LAZY);
            if library.is_null() {
                return;
            }
            let symbol = libc::dlsym(library, c"wl_log_set_handler_client".as_ptr());
            let set_handler: Option<unsafe extern "C" fn(LogHandler)> = mem::transmute(symbol);
            if let Some(set_handler) = set_handler {
                set_handler(say_nothing);
            }
        }
    });
}
