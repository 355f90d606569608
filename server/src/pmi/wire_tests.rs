use super::wire::{BadInput, Decoder, LONGEST_MESSAGE, Message, Version};
use proptest::{collection::vec, prelude::*};

fn decode<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<Result<Message, BadInput>> {
    let mut decoder = Decoder::default();
    let mut all = Vec::new();
    for piece in pieces {
        decoder.push(piece);
        all.extend(std::iter::from_fn(|| decoder.next_message()));
    }
    all
}

fn message(version: Version, command: &str, fields: &[(&str, &str)]) -> Result<Message, BadInput> {
    let fields = fields.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    Ok(Message { version, command: command.into(), fields })
}

fn any_message() -> impl Strategy<Value = Message> {
    let of = |version, value: &'static str, last: &'static str| {
        ("[a-z_-]{1,12}", vec(("[a-k]{1,8}", value), 0..5), last).prop_map(
            move |(command, mut fields, last)| {
                fields.push(("value".into(), last));
                let fields = fields.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
                Message { version, command: command.into(), fields }
            },
        )
    };
    prop_oneof![of(Version::One, "[!-~]{0,20}", "[ -~]{0,20}"), of(Version::Two, "[; =\na]{0,20}", ".{0,20}")]
}

proptest! {
    #[test]
    fn messages_come_back_however_the_stream_is_cut(messages in vec(any_message(), 0..8), cut in 1..64usize) {
        let stream: Vec<u8> = messages.iter().flat_map(Message::encode).collect();
        prop_assert_eq!(decode(stream.chunks(cut)), Vec::from_iter(messages.into_iter().map(Ok)));
    }

    #[test]
    fn a_message_after_a_line_of_noise_is_read(noise in "[a-l][^\n]{0,80}", next in any_message()) {
        let all = decode([&[noise.as_bytes(), b"\n", &next.encode()].concat()[..]]);
        prop_assert_eq!(all.len(), 2);
        prop_assert_eq!(&all[1], &Ok(next));
    }

    #[test]
    fn no_input_gives_more_results_than_bytes(stream in "(m?cmd=|endcmd|[0-9 ;=a\n]){0,80}", cut in 1..16usize) {
        prop_assert!(decode(stream.as_bytes().chunks(cut)).len() <= stream.len());
    }
}

#[test]
fn a_spawn_has_one_pair_a_line() {
    let stream = b"mcmd=spawn\nexecname=a b\narg1=x=y\nendcmd\n";
    let expected = message(Version::One, "spawn", &[("execname", "a b"), ("arg1", "x=y")]);
    assert_eq!(decode(stream.chunks(3)), [expected]);
}

#[test]
fn a_name_may_hold_spaces() {
    let expected = message(Version::One, "publish_name", &[("service", "my name"), ("port", "p")]);
    assert_eq!(decode([&b"cmd=publish_name service=my name port=p \n"[..]]), [expected]);
}

#[test]
fn a_length_may_be_padded_on_either_side() {
    let expected = message(Version::Two, "finalize", &[]);
    assert_eq!(decode([&b"13    cmd=finalize;    13cmd=finalize;"[..]]), [expected.clone(), expected]);
}

#[test]
fn an_overlong_line_is_refused_once() {
    let stream = [b"cmd=put value=", &vec![b'x'; 3 * LONGEST_MESSAGE][..], b"\ncmd=finalize\n"].concat();
    for cut in [4096, stream.len()] {
        assert_eq!(
            decode(stream.chunks(cut)),
            [Err(BadInput::TooLong), message(Version::One, "finalize", &[])]
        );
    }
}
