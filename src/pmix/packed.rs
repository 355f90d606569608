//! Takes pieces off the front of bytes in libpmix's usual packing. Its debug builds pack another way.

use super::sys;
use std::ffi::CStr;

pub const COUNT_OF_ONE: u8 = 2;

/// Not in every version's header.
const BUFFER: i32 = 26;
/// libpmix 4 to 6 unpack these into a value whatever their size, and so write past its end.
const LARGER_THAN_A_VALUE: [i32; 6] =
    [sys::PMIX_VALUE, sys::PMIX_APP, sys::PMIX_INFO, sys::PMIX_PDATA, BUFFER, sys::PMIX_KVAL];

/// libpmix's packed integers: seven bits a byte, low ones first; signed ones are doubled.
pub fn number(bytes: &mut &[u8]) -> Option<usize> {
    let digits = bytes.split_off(..bytes.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1)?;
    Some(digits.iter().rev().fold(0, |number, byte| number << 7 | usize::from(byte & 0x7f)))
}

/// Each packed run starts with its count.
pub fn count_of(expected: usize, bytes: &mut &[u8]) -> Option<()> {
    (number(bytes)? == expected.checked_mul(2)?).then_some(())
}

pub fn one_number(bytes: &mut &[u8]) -> Option<usize> {
    count_of(1, bytes)?;
    number(bytes)
}

pub fn sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = number(bytes)?;
    bytes.split_off(..length)
}

pub fn byte_object<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    count_of(1, bytes)?;
    sized(bytes)
}

pub fn text<'a>(bytes: &mut &'a [u8]) -> Option<&'a CStr> {
    let length = number(bytes).filter(|doubled| doubled % 2 == 0)? / 2;
    CStr::from_bytes_with_nul(bytes.split_off(..length)?).ok()
}

/// The type that a value starts with. `None` if libpmix must not be asked to unpack it.
pub fn value_type(bytes: &mut &[u8]) -> Option<i32> {
    let kind = i32::from(*bytes.split_off_first()?);
    (kind < 0x80 && !LARGER_THAN_A_VALUE.contains(&kind)).then_some(kind)
}

/// The same, for the value of an entry: a key, flags, and then that.
pub fn entry_type(mut bytes: &[u8]) -> Option<i32> {
    count_of(1, &mut bytes)?;
    text(&mut bytes)?;
    number(&mut bytes)?;
    value_type(&mut bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_whose_value_would_overflow_is_refused_however_its_type_is_spelled() {
        let type_of = |value: &[u8]| entry_type(&[b"\x02\x04k\0\0", value].concat());
        assert_eq!(type_of(b"\x01\x01"), Some(sys::PMIX_BOOL));
        assert_eq!(type_of(b"\x18\x04k\0\0\x01\x01"), None);
        assert_eq!(type_of(b"\x98\0\x04k\0\0\x01\x01"), None);
    }
}
