// Package message sends and receives whole messages over a connection, without
// copying them.
//
//	c, err := message.Open(ctx, conn, message.Config{})
//	err = c.Send([]byte("hello"))
//	m, err := c.Receive()
//
// On a [transport.Conn], a small message is built in place in the send ring and
// read in place from the receive ring. A larger one, up to [MaxSize], lives in
// a buffer from the connection's pool. On shm both ends map that buffer and
// only its descriptor crosses; on rdma the receiver pulls it by RDMA READ. On
// tcp, and on any other [net.Conn] such as TLS, the same calls work by copying.
//
// # Ownership
//
//   - A [Draft] is yours from Reserve until you send, queue or cancel it. There
//     is one at a time.
//   - A [Message] is yours from Receive until Release or the next Receive.
//   - After that the handle's methods return [ErrReleased], and slices that you
//     got from it must not be used.
//   - Close takes neither away, so it is safe while another goroutine uses them.
//     One that is never given back keeps the connection's memory for good.
//   - On the fast links the peer can alter a received message while you read it.
//     Copy what must stay as checked.
//
// # Concurrency
//
// Methods may be called concurrently, and messages from concurrent Sends never
// mix. Since a Receive releases the message before it, one goroutine should do
// the receiving.
package message
