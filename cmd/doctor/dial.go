//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/ringlane/ringlane/transport"
)

// A step is one stage on a dial's way to a fast link.
type step string

// The steps, in order.
const (
	stepOptions   step = "options"   // the link is allowed
	stepRoute     step = "route"     // it could reach the address
	stepMarks     step = "marks"     // the TCP handshake arrives with its hop limit and DSCP
	stepGreeting  step = "greeting"  // the listener answers the marks
	stepOffer     step = "offer"     // its answer includes the link
	stepResources step = "resources" // both ends have a working device, and room
	stepHandshake step = "handshake" // the link's own set-up
)

// stepOf returns the step at which a link was given up. Lost marks look like a missing greeting from here.
func stepOf(f *transport.LinkError) step {
	switch f.Reason {
	case transport.ReasonDisabled, transport.ReasonShort:
		return stepOptions
	case transport.ReasonRoute, transport.ReasonNoDevice, transport.ReasonUnsupported:
		return stepRoute
	case transport.ReasonPeer:
		if strings.Contains(f.Err.Error(), "not greeted") {
			return stepGreeting
		}
		return stepOffer
	case transport.ReasonVersion:
		return stepGreeting
	case transport.ReasonPermission, transport.ReasonLockedMemory, transport.ReasonLimit, transport.ReasonSelfTest:
		return stepResources
	}
	return stepHandshake
}

// dialer waits longer for a link than a program does by default. A program's
// connection would move to a slow link later, and doctor wants to see that outcome.
func (e *exam) dialer(links []transport.Link) *transport.Dialer {
	d := &transport.Dialer{Options: transport.Options{Links: links}}
	if os.Getenv("RINGLANE_HANDSHAKE_TIMEOUT") == "" {
		d.HandshakeTimeout = e.timeout / 2
	}
	return d
}

// checkDial connects as a program would, and explains the link that it gets.
func (e *exam) checkDial(ctx context.Context) {
	const check = "dial"
	e.Dial = &dial{Address: e.address}
	ctx, cancel := context.WithTimeout(ctx, e.timeout)
	defer cancel()
	netConn, err := e.dialer(nil).DialContext(ctx, e.network, e.address)
	if err != nil {
		e.add(failure, check, e.address, err.Error(), e.fixForDial(err)...)
		return
	}
	defer netConn.Close()
	conn := netConn.(*transport.Conn)
	greeted := func() bool {
		return !slices.ContainsFunc(conn.Fallbacks(), func(f *transport.LinkError) bool { return stepOf(f) == stepGreeting })
	}
	// A slow server's greeting may still come. If the server is another doctor, it says what it saw.
	var peer *identity
	if !greeted() && conn.SetReadDeadline(time.Now().Add(e.timeout/10)) == nil {
		peer, _ = readIdentity(conn) // any other server leaves the cause open
	}

	route := conn.Route()
	e.Dial.Link, e.Dial.Local, e.Dial.Remote = route.Link.String(), conn.LocalAddr().String(), conn.RemoteAddr().String()
	message := fmt.Sprintf("connects over %s, from %s to %s", e.Dial.Link, e.Dial.Local, e.Dial.Remote)
	if route.Device != "" {
		message += fmt.Sprintf(", by way of %s/%d from %v to %v", route.Device, route.Port, route.Local, route.Remote)
	}
	e.add(ok, check, e.address, message)
	for _, f := range conn.Fallbacks() {
		at, why, fix := stepOf(f), f.Err.Error(), e.fixFor(f)
		if at == stepGreeting && f.Reason == transport.ReasonPeer {
			fix = append(fix, "doctor -serve HOST:PORT  # on the server's host; a dial to that shows whether the path loses the marks")
			if peer != nil {
				at, why, fix = peer.explainSilence()
			}
		}
		e.Dial.Fallbacks = append(e.Dial.Fallbacks, fallback{f.Link.String(), string(f.Reason), why, at})
		severity := warning
		if expected(f) {
			severity = note
		}
		e.add(severity, check, "not "+f.Link.String(), fmt.Sprintf("stopped at the %s step: %s", at, why), fix...)
	}
}

// The hop limits with which a marked handshake may arrive; see docs/protocol.md.
const leastMarkedHops, markedHops = 81, 96

// explainSilence says why a doctor that serves has not greeted a connection.
func (peer *identity) explainSilence() (at step, why string, fix []string) {
	seen := fmt.Sprintf("the server saw the handshake come from %s with hop limit %d", peer.Seen.From, peer.Seen.HopLimit)
	switch {
	case peer.Seen.HopLimit < leastMarkedHops || peer.Seen.HopLimit > markedHops:
		return stepMarks, fmt.Sprintf("%s, and it left with %d: a proxy ends the connection on the way, or something rewrites the hop limit", seen, markedHops),
			[]string{"# dial the server directly, or exempt its port from the proxy or service mesh"}
	case peer.Lacks != "":
		return stepOffer, "the server has no fast link for this connection: " + peer.Lacks, []string{"doctor  # on the server's host"}
	}
	return stepMarks, seen + ", which is right, so its DSCP was rewritten on the way, or the server does not count that source as near",
		[]string{
			"sudo tcpdump -nv 'tcp[tcpflags] == tcp-syn'  # on the server's host: tos should be 0xc or 0x1c",
			"# let DSCP 3 and 7 through; for a source outside the private ranges, set RINGLANE_FABRIC on both hosts",
		}
}

func (e *exam) fixForDial(err error) []string {
	if e.network == "shm" {
		return []string{"ls -ld -- " + quote(e.address) + `  # a server must listen there on the "shm" network, and this user must be able to write to it`}
	}
	if linkErr, classified := errors.AsType[*transport.LinkError](err); classified {
		return e.fixFor(linkErr)
	}
	name, _, _ := net.SplitHostPort(e.address)
	return fixForConnection(err, name)
}
