//! A session's MD5 password. No error quotes any of it.

use std::path::Path;

use secrecy::SecretSlice;

use crate::sys::read_small;

/// The file's line ending, and a byte order mark, are no part of the password.
pub fn read(path: &Path) -> Result<SecretSlice<u8>, String> {
    let (name, limit) = (path.display(), libc::TCP_MD5SIG_MAXKEYLEN);
    let bytes = read_small(path).map_err(|error| format!("cannot read the password file {name}: {error}"))?;
    let mut password = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    while let [rest @ .., b'\r' | b'\n'] = password {
        password = rest;
    }
    if !(1..=limit).contains(&password.len()) || password.iter().any(|byte| b"\0\r\n".contains(byte)) {
        return Err(format!("the password file {name} must hold one line of 1 to {limit} bytes"));
    }
    Ok(password.to_vec().into())
}

#[test]
fn a_password_is_read_as_people_save_it_and_never_quoted() {
    use secrecy::ExposeSecret;
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |text: &str| std::fs::write(&file, text).map(|()| read(file.path())).unwrap();
    for text in ["open sesame", "open sesame\n", "\u{feff}open sesame\r\n\r\n"] {
        assert_eq!(read(text).unwrap().expose_secret(), b"open sesame");
    }
    for text in ["", "\n", "sesame\nsesame", "s\0e\0", &"sesame".repeat(14)] {
        let error = read(text).unwrap_err();
        assert!(error.ends_with("one line of 1 to 80 bytes") && !error.contains("sesame"), "{error}");
    }
}
