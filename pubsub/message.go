package pubsub

import (
	"fmt"
	"net"
)

// Message is what [Subscriber.Receive] returns.
type Message struct {
	Topic string
	// Data is valid until the next call of Receive. Copy what must outlive that.
	Data []byte
	// Publisher is the sender's [Publisher.ID], which is new for each run.
	Publisher uint64
	// Sequence counts that publisher's messages from 0, over all its topics.
	Sequence uint64
	// From is the publisher's address. It must not be modified.
	From net.Addr
	// Restarted marks the first message received from a publisher that has taken
	// the name, or lacking one the address, of an earlier one. If that one did
	// not close, its last messages may be missing without a [LossError].
	Restarted bool
}

// LossError is returned by [Subscriber.Receive] in the place of messages that it
// cannot deliver. The subscriber goes on working.
type LossError struct {
	Publisher uint64
	From      net.Addr
	// Count messages were lost, the first with Sequence First. What was lost cannot
	// be read, so the count includes topics that were not subscribed to.
	First, Count uint64
	Cause        Cause
}

// Cause is the reason for a [LossError].
type Cause uint8

const (
	// Expired means that the publisher no longer had the messages: its History is
	// too short for its rate, or it closed or restarted.
	Expired Cause = 1 + iota
	// Overflow means that the subscriber's Buffer was full.
	Overflow
	// Unanswered means that no repair came within the subscriber's Timeout.
	Unanswered
	// Silent means that the publisher was not heard for the subscriber's Timeout,
	// and had not closed. Count, which may be 0, is what is known to be missing.
	// If the publisher is heard again, the rest is repaired or reported then.
	Silent
)

// String returns the cause and its cure.
func (c Cause) String() string {
	switch c {
	case Expired:
		return "the publisher no longer has them (raise its History or Linger, or lower its Rate)"
	case Overflow:
		return "the subscriber's buffer was full (call Receive sooner, or raise Buffer)"
	case Unanswered:
		return "no repair came (check that the subscriber can reach the publisher's address)"
	case Silent:
		return "the publisher went silent without closing, and more may be missing (check that it is running)"
	}
	return fmt.Sprintf("Cause(%d)", uint8(c))
}

func (e *LossError) Error() string {
	return fmt.Sprintf("pubsub: lost %d messages from %v, starting at number %d: %v", e.Count, e.From, e.First, e.Cause)
}
