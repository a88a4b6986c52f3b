//! Files that claim to be large are refused without the memory that they ask for.
#![cfg(target_os = "linux")]

use crate::loaders::{npy, npz, safetensors};
use crate::process::{attnscope_after, exits, fails};
use crate::sandbox::Sandbox;
use crate::saved_files::saved;
use std::fs;
use std::process::Command;
use zip::CompressionMethod;
use zip::write::SimpleFileOptions;

/// Gives the binary 64 MiB for its data.
fn softmax(sandbox: &Sandbox, bytes: &[u8]) -> Command {
    fs::write(sandbox.path("given.bin"), bytes).unwrap();
    attnscope_after("ulimit -d 65536", sandbox, "softmax given.bin --backend reference")
}

#[track_caller]
fn assert_refused(bytes: &[u8], cause: &str) {
    fails(&mut softmax(&Sandbox::new(), bytes), &["given.bin", cause]);
}

fn scores(shape: &str, bytes: usize) -> Vec<u8> {
    npy(2, "<f4", "False", shape, &vec![0; bytes])
}

fn deflated(npy: &[u8]) -> Vec<u8> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Deflated);
    npz("scores", npy, options)
}

/// Overwrites the bytes at `offset` from the last `signature`.
fn patched(mut zip: Vec<u8>, signature: &[u8], offset: usize, bytes: &[u8]) -> Vec<u8> {
    let start = zip.windows(4).rposition(|found| found == signature).unwrap() + offset;
    zip[start..][..bytes.len()].copy_from_slice(bytes);
    zip
}

/// An archive of one entry, whose directory says that it unpacks to `size`.
fn claiming(size: usize, zip: Vec<u8>) -> Vec<u8> {
    patched(zip, b"PK\x01\x02", 24, &(size as u32).to_le_bytes())
}

#[test]
fn lying_npy_headers() {
    assert_refused(&scores("500000000,", 8), "takes 2000000000 bytes, but there are 8");
    assert_refused(&scores("4294967296, 4294967296", 0), "impossibly large");
    assert_refused(&scores("1000000000, 0", 0), "no elements");
    assert_refused(&scores("-2,", 8), "damaged");
    assert_refused(&scores(&"(".repeat(4000), 8), "damaged");
    assert_refused(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "4294967295 bytes long");
}

#[test]
fn lying_safetensors_headers() {
    let claim = |shape, end| safetensors("scores", "F32", shape, end, &[0; 8]);
    assert_refused(&claim(&[500_000_000], 2_000_000_000), "but there are 8");
    assert_refused(&claim(&[500_000_000], 8), "damaged");
    assert_refused(&claim(&[1 << 32, 1 << 32], 8), "damaged");
    for length in [99_000_000, u64::MAX] {
        assert_refused(&[&length.to_le_bytes()[..], b"{}"].concat(), "claims to be");
    }
}

#[test]
fn lying_archives() {
    let short = scores("200000000,", 8);
    assert_refused(&deflated(&short), "but there are 8");
    // The directory backs up the header's lie, first within the limit and then past it.
    assert_refused(&claiming(short.len() - 8 + 800_000_000, deflated(&short)), "`scores`");
    assert_refused(&claiming(2 << 30, deflated(&short)), "past the limit of 1.00 GiB");
    // It claims two scores, and unpacks to more than the binary has room for.
    assert_refused(&claiming(scores("2,", 8).len(), deflated(&scores("2,", 80 << 20))), "`scores`");
}

#[test]
fn a_directory_that_claims_millions_of_arrays() {
    let (count, padding) = (4_000_000u64, 5_000_000);
    let mut zip = fs::read(saved("same/zip64.npz")).unwrap();
    let field = |zip: &[u8], signature: &[u8], offset: usize| {
        let start = zip.windows(4).rposition(|found| found == signature).unwrap() + offset;
        u64::from_le_bytes(zip[start..][..8].try_into().unwrap())
    };
    let (directory, end) = (field(&zip, b"PK\x06\x06", 48), field(&zip, b"PK\x06\x07", 8));
    zip.splice(directory as usize..directory as usize, vec![0; padding as usize]);
    let claims = [count, count, 46 * count, directory + padding].map(u64::to_le_bytes);
    let zip = patched(zip, b"PK\x06\x06", 24, claims.as_flattened());
    // A reader looks at those claims only if the older record has no room for its own.
    let zip = patched(zip, b"PK\x05\x06", 8, &[0xff; 12]);
    assert_refused(&patched(zip, b"PK\x06\x07", 8, &(end + padding).to_le_bytes()), "damaged");
}

#[test]
fn the_unpack_limit_can_be_moved() {
    let (sandbox, zip) = (Sandbox::new(), deflated(&scores("1000,", 4000)));
    fails(softmax(&sandbox, &zip).arg("--unpack-limit=4kB"), &["given.bin", "--unpack-limit"]);
    exits(0, softmax(&sandbox, &zip).arg("--unpack-limit=5kB"));
}
