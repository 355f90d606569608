//! Feeds bytes to the PMI decoder as if they came from a rank, in pieces of the size that the first byte gives.
#![no_main]

#[allow(dead_code)]
#[path = "../../server/src/pmi/wire.rs"]
mod wire;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&size, stream)) = input.split_first() else { return };
    let mut decoder = wire::Decoder::default();
    let mut results = 0;
    for piece in stream.chunks(usize::from(size) + 1) {
        decoder.push(piece);
        while let Some(result) = decoder.next_message() {
            results += 1;
            assert!(results <= stream.len(), "a result took no bytes");
            if let Ok(message) = result {
                assert!(!message.encode().is_empty());
            }
        }
    }
});
