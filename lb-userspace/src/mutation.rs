//! Rubbish for the tests of each parser.

/// Makes a few random edits to a valid input.
pub fn mutated(sample: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len());
        match rng.u8(..4) {
            0 => bytes[at] = rng.u8(..),
            1 => bytes.insert(at, rng.choice(*b"{}[]:,-&*!|>'\"#\n 09").unwrap()),
            2 => drop(bytes.remove(at)),
            _ => bytes.extend_from_within(at..),
        }
    }
    bytes
}
