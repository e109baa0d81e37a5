// Package transport is a faster net.Listen and net.Dial. A connection runs over
// shared memory when both ends are on one host, over RDMA when both hosts have
// a device, and over plain TCP with everyone else.
//
//	l, err := transport.Listen("tcp", ":8080")
//	c, err := transport.Dial("tcp", "db.internal:8080")
//
// # Networks
//
// With "tcp", "tcp4" and "tcp6", every connection is a real TCP connection, so
// firewalls, NAT and socket hand-over work as they always do. If both ends use
// this package, its bytes move to a faster link, and back to TCP if that link
// fails or is needed elsewhere. The program notices neither. Plain TCP clients
// and servers interoperate. [Conn.Link] tells which link a connection is on, and
// [Conn.Fallback] why it is not on a faster one.
//
// "shm" and "rdma" give that link for life, or an error that says why not. A "shm"
// address may also be a socket path. Package net's other networks, such as "unix"
// and "udp", are passed on to it.
//
// For datagrams, see [ListenPacket] and [ListenMulticast].
//
// # Behaviour
//
// A [Conn] behaves as a [net.TCPConn] does, and its methods may be called
// concurrently. Errors are [*net.OpError] around what package net would give;
// a clean end of stream is a bare [io.EOF]. Nothing is encrypted unless TLS
// runs on top. For a vectored write, call [Conn.WriteBuffers]: [net.Buffers]
// writes its parts one by one to any connection that is not package net's own.
//
// [Conn.Reserve] and [Conn.Peek] lend the connection's own buffers, so that a
// program can send and receive without a copy.
//
// On systems other than Linux the package gives plain TCP and UDP.
package transport
