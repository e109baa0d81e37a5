// Package message sends and receives whole messages over a connection, and lets
// both ends work on them in place.
//
//	c, err := message.Open(ctx, conn, message.Config{})
//	err = c.Send([]byte("hello"))
//	m, err := c.Receive()
//
// On a [transport.Conn], a small message is built in the connection's send buffer
// and read from its receive buffer. When large messages, up to [MaxSize], follow
// each other, they go through a pool of buffers. On shm both processes map the
// pool, and on rdma the card moves each message from one pool buffer to another.
// Otherwise, and on any other [net.Conn] such as TLS, the same calls copy the
// bytes through the stream.
//
// # Ownership
//
//   - A [Draft] belongs to the caller from [Conn.Reserve] until it is sent, queued
//     or cancelled. A connection has one draft at a time.
//   - A [Message] belongs to the caller from [Conn.Receive] until [Message.Release]
//     or the next receive.
//   - After that the handle's methods return [ErrReleased], and slices obtained
//     from it must not be used.
//   - [Conn.Close] does not invalidate either, so it is safe to call while another
//     goroutine uses them. End every draft, and release the last message. Otherwise
//     the buffer that it lies in may never be freed.
//   - On shm and rdma the peer can alter a received message while it is being read.
//     Copy whatever must not change after it has been validated.
//
// # Concurrency
//
// Methods may be called concurrently, and messages from concurrent sends are never
// interleaved. Since a receive releases the previous message, only one goroutine
// should receive.
package message
