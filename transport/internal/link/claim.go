package link

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
)

// A Secret is known to the two ends of one TCP connection, from its greeting.
type Secret [16]byte

// ProofSize is the size of the result of [Secret.Prove].
const ProofSize = 16

// Prove returns the proof that a holder of the secret wrote the messages. A
// request is proved alone, and an answer together with its request. Each begins
// with its own magic, so one proof cannot stand for another.
func (s Secret) Prove(messages ...[]byte) []byte {
	mac := hmac.New(sha256.New, s[:])
	for _, m := range messages {
		mac.Write(m)
	}
	return mac.Sum(nil)[:ProofSize]
}

// Verify reports whether proof is the result of Prove for the messages.
func (s Secret) Verify(proof []byte, messages ...[]byte) bool {
	return hmac.Equal(proof, s.Prove(messages...))
}

// A Claim says which connection a dialer wants a lane for.
type Claim struct {
	ID uint64 // from the greeting
	// Attempt grows with each request, so that a recorded one cannot be used again.
	Attempt uint32
	// Busy says that the connection may take the lane of an idle one.
	Busy bool
	// Fixed says that the connection must keep this lane for life.
	Fixed bool
}

// ClaimSize is the size of an encoded claim.
const ClaimSize = 13

// Append appends the claim's encoding: 0 id, 8 attempt, 12 flags.
func (c Claim) Append(b []byte) []byte {
	var flags byte
	if c.Busy {
		flags |= 1
	}
	if c.Fixed {
		flags |= 2
	}
	return append(binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(b, c.ID), c.Attempt), flags)
}

// ParseClaim decodes a claim. It ignores flags that it does not know.
func ParseClaim(b [ClaimSize]byte) Claim {
	return Claim{ID: binary.LittleEndian.Uint64(b[:]), Attempt: binary.LittleEndian.Uint32(b[8:]), Busy: b[12]&1 != 0, Fixed: b[12]&2 != 0}
}

// A Request is a dialer's well-formed request for a lane. Nothing in it is
// trusted until Verify has succeeded. It ends with Accept or with Refuse.
type Request interface {
	Claim() Claim
	// Route has the link, the ring size asked for and, on rdma, the device and addresses.
	Route() Route
	// Verify reports whether the dialer holds the secret.
	Verify(Secret) bool
	// Accept makes the lane and answers. On rdma the rings have the size given,
	// which is at most that asked for. If it fails, it has refused the request.
	Accept(ctx context.Context, s Secret, ring int, o Options) (*Lane, error)
	// Refuse tells the dialer the kind of err, as package reason classifies it.
	Refuse(err error)
}

// WaitMode is how a blocked call passes the time. The values are those of wait.Mode.
type WaitMode uint8

// The wait modes.
const (
	WaitAdaptive WaitMode = iota
	WaitBusy
	WaitSleep
)

// Options are the settings of one end of a lane.
type Options struct {
	Wait  WaitMode
	Cores []int // for the pollers of the busy mode

	// Fixed says that the connection cannot carry on without the lane. On rdma
	// the device then retries for as long as the route allows. Otherwise it
	// gives up within a second, so that TCP can take over.
	Fixed bool
	// SelfTest says that a device must have passed its loopback test.
	SelfTest bool
	// TrafficClass is the type of service on rdma; 0 leaves the host's default.
	TrafficClass uint8
	// StrictOrdering turns off PCIe relaxed ordering for the rings.
	StrictOrdering bool
}
