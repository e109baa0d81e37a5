//go:build linux

// Package conformance checks that a device and its provider behave as package
// verbs promises. It needs no peer and no package testing, so a program can run
// it on a user's card.
//
// Each check makes its own objects on the given context, sends between two
// queue pairs of one port, and closes what it made. No packet is addressed to
// another host, though on iWARP a check listens on a port of the device for a moment.
// Checks may run beside other users of the context.
package conformance

import (
	"context"
	"time"

	"github.com/ringlane/ringlane/verbs"
)

// A Check is one named test.
type Check struct {
	Name string
	body func(*rig)
}

// timeLimit is long enough for an emulated machine under load.
const timeLimit = 30 * time.Second

// Run runs the check until ctx ends, or for 30 seconds at most. The error
// matches errors.ErrUnsupported if the device lacks the feature, which is not a pass.
func (c Check) Run(ctx context.Context, device *verbs.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	return run(ctx, device, c.body)
}

// Checks returns the whole suite.
func Checks() []Check {
	return []Check{
		{"queries", checkQueries},
		{"self-test", func(r *rig) { probe(r) }},
		{"send", checkSend},
		{"write", checkWrite},
		{"read", checkRead},
		{"immediate data", checkImmediate},
		{"atomics", checkAtomics},
		{"scatter-gather", checkScatterGather},
		{"inline", checkInline},
		{"wrap-around", checkWrapAround},
		{"full queues", checkFullQueues},
		{"concurrent posts", checkConcurrentPosts},
		{"unreliable connection", checkUC},
		{"datagrams", checkDatagrams},
		{"multicast attach", checkMulticastAttach},
		{"shared receive queue", checkSRQ},
		{"completion events", checkCompletionEvents},
		{"solicited events", checkSolicitedEvents},
		{"invalid requests", checkInvalidRequests},
		{"remote protection", checkRemoteProtection},
		{"local protection", checkLocalProtection},
		{"receiver not ready", checkReceiverNotReady},
		{"short receive", checkShortReceive},
		{"flush and reset", checkFlushAndReset},
		{"closing order", checkClosingOrder},
	}
}
