//! Asks the kernel who owns the other end of a connection on the loopback interface.

use netlink_packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, IPPROTO_TCP, SockDiagMessage};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use std::{
    fs::File,
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::fd::OwnedFd,
};

/// Matches a socket whatever its cookie.
const ANY_COOKIE: [u8; 8] = [0xff; 8];

pub struct SocketOwners {
    /// A `sock_diag` socket of the listener's network namespace.
    netlink: File,
    listener: SocketAddr,
}

impl SocketOwners {
    /// `None` if the kernel cannot even find the listener, as without its `tcp_diag` module.
    pub fn new(netlink: OwnedFd, listener: SocketAddr) -> Option<Self> {
        let owners = Self { netlink: netlink.into(), listener };
        owners.look_up(listener, (Ipv4Addr::UNSPECIFIED, 0).into()).map(|_| owners)
    }

    /// `None` if the client has closed its socket, which then has no owner.
    pub fn uid_of(&self, client: SocketAddr) -> Option<u32> {
        let socket = self.look_up(client, self.listener)?;
        // If no connected socket matches, the kernel may answer with a listener on the client's port.
        (socket.inode != 0 && socket.socket_id.destination_port == self.listener.port()).then_some(socket.uid)
    }

    fn look_up(&self, local: SocketAddr, remote: SocketAddr) -> Option<InetResponseHeader> {
        let request = SockDiagMessage::InetRequest(InetRequest {
            family: AF_INET,
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::empty(),
            states: StateFlags::all(),
            socket_id: SocketId {
                source_address: local.ip(),
                source_port: local.port(),
                destination_address: remote.ip(),
                destination_port: remote.port(),
                interface_id: 0,
                cookie: ANY_COOKIE,
            },
        });
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST;
        let mut message = NetlinkMessage::new(header, request.into());
        message.finalize();
        let mut buffer = [0; 4096];
        message.serialize(&mut buffer[..message.buffer_len()]);
        (&self.netlink).write_all(&buffer[..message.buffer_len()]).ok()?;
        let length = (&self.netlink).read(&mut buffer).ok()?;
        match NetlinkMessage::deserialize(&buffer[..length]).ok()?.payload {
            NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => Some(response.header),
            _ => None,
        }
    }
}

/// Whether this kernel can tell who owns a connection.
pub fn is_supported() -> bool {
    let ask = |listener: TcpListener| SocketOwners::new(open_netlink()?, listener.local_addr().ok()?);
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok().and_then(ask).is_some()
}

fn open_netlink() -> Option<OwnedFd> {
    socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::empty(), SockProtocol::NetlinkSockDiag).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::TcpStream;

    #[test]
    fn a_connection_has_an_owner_until_its_caller_closes_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let owners = SocketOwners::new(open_netlink().unwrap(), address).unwrap();
        let client = TcpStream::connect(address).unwrap();
        let (_accepted, from) = listener.accept().unwrap();
        assert_eq!(owners.uid_of(from), Some(nix::unistd::geteuid().as_raw()));
        drop(client);
        assert_eq!(owners.uid_of(from), None);
    }
}
