// Package pubsub delivers messages on named topics from publishers to any number
// of subscribers, over multicast datagrams and without a broker. It runs on the
// kernel's UDP, on RDMA unreliable datagrams, or on any other net.PacketConn.
//
// A subscriber gets each publisher's messages once and in order. It asks for lost
// datagrams again, and the publisher repairs them from a bounded history. What
// cannot be repaired is returned by Receive as a [*LossError] with its count.
// Publishers never wait for subscribers, so a slow one holds nobody back.
//
// Publish copies its data. The Data of a received [Message] belongs to the
// subscriber and is valid until the next Receive. One goroutine at a time may
// call Receive; every other method may be called concurrently.
//
// Nothing is encrypted or authenticated: whoever can send to the group can
// publish.
package pubsub
