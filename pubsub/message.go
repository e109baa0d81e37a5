package pubsub

import (
	"fmt"
	"net"
)

// Message is what [Subscriber.Receive] returns.
type Message struct {
	// Topic is the topic that the message was published on.
	Topic string
	// Data is valid until the next call of Receive. Copy what must outlive that.
	Data []byte
	// Publisher is the sender's [Publisher.ID], which is new for each run.
	Publisher uint64
	// Sequence counts that publisher's messages from 0, over all its topics.
	Sequence uint64
	// From is the publisher's address. It must not be modified.
	From net.Addr
	// Restarted marks the first message received from a publisher that has the same
	// [PublisherConfig.Name] as an earlier one or, if it has no name, the same IP
	// address and port. If the earlier one did not close, its last messages may be
	// missing without a [LossError].
	Restarted bool
}

// LossError is returned by [Subscriber.Receive] in the place of messages that it
// cannot deliver. The subscriber goes on working.
type LossError struct {
	// Publisher and From identify the sender, as in [Message].
	Publisher uint64
	From      net.Addr
	// First is the Sequence of the first lost message, and Count is how many were
	// lost. The topics of lost messages are unknown, so Count includes messages on
	// topics that were not subscribed to.
	First, Count uint64
	// Cause says why they were lost.
	Cause Cause
}

// Cause is the reason for a [LossError].
type Cause uint8

const (
	// Expired means that the messages had left the publisher's history before the
	// subscriber could get them, or that the publisher closed or restarted first.
	Expired Cause = 1 + iota
	// Overflow means that the subscriber's Buffer had no room for the messages for
	// as long as the publisher held them.
	Overflow
	// Unanswered means that no repair came within the subscriber's Timeout.
	Unanswered
	// Silent means that the publisher has not closed, but was not heard for the
	// subscriber's Timeout or, on "shm", has died. Count, which may be 0, is what is
	// known to be missing. If the publisher is heard again, the rest is repaired or
	// reported then.
	Silent
	// Dropped means that a publisher with a MaxStall went on without this lossless
	// subscriber, which had made no progress for that long, or had not joined yet.
	Dropped
	// Corrupt means that a publisher on "shm" wrote a malformed log. Nothing more is
	// received from that publisher. Count is 0, since the rest cannot be read.
	Corrupt
	// Unheard means that the subscriber's process was paused, and the system dropped
	// datagrams meanwhile that no known publisher accounts for. A publisher may have
	// started and closed without being noticed. Publisher, From and Count are zero.
	Unheard
)

// String describes the cause, and says how to avoid it.
func (c Cause) String() string {
	switch c {
	case Expired:
		return "the publisher no longer has them (raise its History or Linger, lower its Rate, or use Lossless and MaxStall)"
	case Overflow:
		return "the subscriber's buffer was full (call Receive sooner, or raise Buffer)"
	case Unanswered:
		return "no repair came (check that the subscriber can reach the publisher's address)"
	case Silent:
		return "the publisher went silent without closing, and more may be missing (check that it is running)"
	case Dropped:
		return "the publisher stopped waiting for this subscriber (call Receive sooner, raise MaxStall, or start with WaitForSubscribers)"
	case Corrupt:
		return "the publisher's log is malformed, and the rest is unreadable (restart the publisher)"
	case Unheard:
		return "datagrams were dropped while this process was paused, and a publisher may have been missed altogether (raise Packet.ReadBuffer, or the publishers' Linger)"
	}
	return fmt.Sprintf("Cause(%d)", uint8(c))
}

// Error says what was lost, and why.
func (e *LossError) Error() string {
	if e.Cause == Unheard {
		return "pubsub: " + e.Cause.String()
	}
	return fmt.Sprintf("pubsub: lost %d messages from %v, starting at number %d: %v", e.Count, e.From, e.First, e.Cause)
}
