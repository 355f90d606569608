//! What the kernel knows of a rank's TCP connection.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{mem, net::TcpStream, os::fd::AsFd, os::fd::AsRawFd, time::Duration};

pub fn is_open(socket: &TcpStream) -> bool {
    let mut state = [PollFd::new(socket.as_fd(), PollFlags::from_bits_retain(libc::POLLRDHUP))];
    poll(&mut state, PollTimeout::ZERO) == Ok(0)
}

pub fn unread_bytes(socket: &TcpStream) -> libc::c_int {
    let mut count = 0;
    // SAFETY: `FIONREAD` writes one `int`, or nothing if it fails.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::FIONREAD, &raw mut count) };
    count
}

/// The time since the socket last received data.
pub fn idle_time(socket: &TcpStream) -> Option<Duration> {
    // SAFETY: any bytes are a valid record.
    let about: libc::tcp_info = unsafe { option(socket, libc::TCP_INFO) }?;
    Some(Duration::from_millis(about.tcpi_last_data_recv.into()))
}

/// The age of the rank's last message, if libpmix has sent nothing since. The rank then likely waits for an answer.
///
/// The kernel's clock often has both in one tick. But it delays acknowledgements on a socket that has just answered
/// promptly, and stops that when a message stays unanswered, which tells the order.
pub fn unanswered_for(socket: &TcpStream) -> Option<Duration> {
    // SAFETY: any bytes are valid for both types.
    let (about, quick_ack): (libc::tcp_info, libc::c_int) =
        unsafe { (option(socket, libc::TCP_INFO)?, option(socket, libc::TCP_QUICKACK)?) };
    let (received, sent) = (about.tcpi_last_data_recv, about.tcpi_last_data_sent);
    (received < sent || (received == sent && quick_ack != 0)).then(|| Duration::from_millis(received.into()))
}

/// # Safety
/// Any bytes are a valid `T`.
unsafe fn option<T>(socket: &TcpStream, name: libc::c_int) -> Option<T> {
    // SAFETY: by the caller's promise, and the kernel writes no more than the length.
    unsafe {
        let (mut value, mut length) = (mem::zeroed::<T>(), size_of::<T>() as libc::socklen_t);
        let status = libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            name,
            (&raw mut value).cast(),
            &mut length,
        );
        (status == 0).then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{io::Read, io::Write, net::TcpListener, thread};

    #[test]
    fn the_last_word_is_told_even_within_one_tick() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        for messages in [2, 3, 4, 5, 40, 41] {
            let rank = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let server = listener.accept().unwrap().0;
            for (mut from, mut to) in [(&rank, &server), (&server, &rank)].into_iter().cycle().take(messages)
            {
                from.write_all(b".").unwrap();
                to.read_exact(&mut [0]).unwrap();
            }
            // A delayed acknowledgement is out by then.
            thread::sleep(Duration::from_millis(250));
            assert_eq!(unanswered_for(&server).is_some(), messages % 2 == 1, "after {messages} messages");
        }
    }
}
