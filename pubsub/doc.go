// Package pubsub delivers messages on named topics from publishers to any number
// of subscribers, without a broker. The same API runs on three networks:
//
//   - "shm" is shared memory between the processes of one Linux host. Each publisher
//     writes one log, which its subscribers map read-only.
//   - "udp" is the kernel's UDP. Any other net.PacketConn works too.
//   - "ud" is RDMA unreliable datagrams.
//
// Use [Dial] and [Listen] for "shm" and for multicast groups. Where there is no
// multicast, use [Bind] and [Connect]: subscribers then name the publisher's address.
//
// A subscriber gets each publisher's messages once and in order. The publisher keeps
// a bounded history, from which subscribers recover what the network lost or what
// they were too slow to take. If a message is no longer there, Receive returns a
// [*LossError] in its place.
//
// By default a publisher never waits for a subscriber. One with a
// [PublisherConfig.MaxStall] waits for those that are [SubscriberConfig.Lossless].
//
// Publish copies its data. The Data of a received [Message] belongs to the
// subscriber and is valid until the next Receive. One goroutine at a time may
// call Receive; every other method may be called concurrently.
//
// Nothing is encrypted or authenticated: whoever can reach an address can publish
// and subscribe there.
package pubsub
