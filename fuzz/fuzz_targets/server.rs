//! Feeds bytes to slurmstepd as if they came from the PMIx server.
#![no_main]

#[path = "../../tests/server_messages/stepd.rs"]
mod stepd;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    stepd::feed(input);
    // The same bytes as well-formed frames, so that little time goes into guessing lengths.
    let frames = input.split(|&byte| byte == b'\n').map(|message| {
        let length = message.len() as u32;
        [&(length + 4).to_be_bytes()[..], &length.to_be_bytes(), message].concat()
    });
    stepd::feed(&frames.collect::<Vec<_>>().concat());
});
