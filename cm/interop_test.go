//go:build linux

package cm_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

// These tests have rdma-core's unmodified programs on the other guest.

const (
	toolPort     = 7471
	udaddyPort   = 7174 // it has no option for another
	toolMessages = 10   // how many ucmatose, udaddy and mckey send by default
)

// toolMessage has the size that they send by default.
var toolMessage = strings.Repeat("x", 100)

func (r *rig) tool(format string, args ...any) *proctest.Proc {
	words := strings.Fields(fmt.Sprintf(format, args...))
	return labtest.Peer.Start(r, proctest.Command(words[0], words[1:]...).Under("stdbuf", "-oL"))
}

// rpingBuffer is how rping announces memory.
type rpingBuffer struct {
	Addr       uint64
	RKey, Size uint32
}

const (
	rpingRounds = 5
	rpingSize   = 1000
)

func (r *rig) announce(e *end, b rpingBuffer) {
	r.Helper()
	wire, err := binary.Append(nil, binary.BigEndian, b)
	r.ok(err)
	r.ok(e.send(r.ctx, string(wire)))
}

func (r *rig) announced(e *end) (b rpingBuffer) {
	r.Helper()
	_, err := binary.Decode([]byte(r.payload(e)), binary.BigEndian, &b)
	r.ok(err)
	return b
}

func TestLabRping(t *testing.T) {
	r := labRig(t)
	depth := cm.Params{ResponderResources: 1, InitiatorDepth: 1}

	// The server reads the client's text and writes it back to a second buffer.
	r.run("client", func(r *rig) {
		server := r.tool("rping -s -v -V -a %v -p %d -C %d -S %d", labtest.Peer.IPv6(), toolPort, rpingRounds, rpingSize)
		labtest.Peer.AwaitListener(r, toolPort)
		e := r.attach(r.resolved(cm.Config{}, at(labtest.Peer.IPv6(), toolPort)), cm.QPConfig{Access: allAccess})
		_, err := e.Connect(r.ctx, depth)
		r.ok(err)
		source, sink := e.mr.Bytes()[scratch:][:rpingSize], e.mr.Bytes()[scratch+rpingSize:][:rpingSize]
		for round := range rpingRounds {
			copy(source[:rpingSize-1], strings.Repeat(fmt.Sprint("round ", round, ";"), rpingSize))
			for _, offset := range []uint64{scratch, scratch + rpingSize} {
				r.announce(e, rpingBuffer{e.mr.Addr() + offset, e.mr.RKey(), rpingSize})
				r.announced(e)
			}
			if !bytes.Equal(source, sink) {
				r.Fatalf("round %d came back as %q", round, sink)
			}
			server.Expect(fmt.Sprint("round ", round, ";"))
		}
		r.ok(e.Disconnect(r.ctx))
	})

	r.run("server", func(r *rig) {
		listener := r.listener(cm.Config{}, r.self)
		client := r.tool("rping -c -v -V -a %v -p %d -C %d -S %d", r.self, portOf(listener), rpingRounds, rpingSize)
		id, _ := r.request(listener)
		e := r.attach(id, cm.QPConfig{})
		r.ok(e.Accept(r.ctx, depth))
		for round := range rpingRounds {
			for _, op := range []verbs.Opcode{verbs.OpRead, verbs.OpWrite} {
				b := r.announced(e)
				r.ok(e.post(r.ctx, verbs.SendWR{Op: op, RemoteAddr: b.Addr, RKey: b.RKey, SGL: []verbs.SGE{e.mr.SGE(scratch, int(b.Size))}}))
				r.announce(e, rpingBuffer{})
			}
			client.Expect(fmt.Sprint("ping data: rdma-ping-", round))
		}
		r.next(id, cm.EventDisconnected)
		r.ok(e.Disconnect(r.ctx))
		client.Success()
	})
}

func TestLabUcmatose(t *testing.T) {
	r := labRig(t)
	const connections = 3
	each := func(ends []*end, f func(*end)) {
		for _, e := range ends {
			for range toolMessages {
				f(e)
			}
		}
	}

	// The server sends, the client answers, and the server disconnects.
	r.run("client", func(r *rig) {
		server := r.tool("ucmatose -p %d -c %d", toolPort, connections)
		labtest.Peer.AwaitListener(r, toolPort)
		var ends []*end
		for range connections {
			e := r.attach(r.resolved(cm.Config{}, at(r.peer, toolPort)), cm.QPConfig{})
			_, err := e.Connect(r.ctx, cm.Params{})
			r.ok(err)
			ends = append(ends, e)
		}
		each(ends, func(e *end) { r.payload(e) })
		each(ends, func(e *end) { r.ok(e.send(r.ctx, toolMessage)) })
		for _, e := range ends {
			r.next(e.ID, cm.EventDisconnected)
			r.ok(e.Disconnect(r.ctx))
		}
		server.Expect("data transfers complete")
		server.Success()
	})

	r.run("server", func(r *rig) {
		established := make(chan *end, connections)
		listener := r.listener(cm.Config{Handler: func(event cm.Event) {
			switch event.Type {
			case cm.EventConnectRequest:
				e, err := attachEnd(event.ID, cm.QPConfig{})
				if err == nil {
					e.SetContext(e)
					err = e.StartAccept(cm.Params{})
				}
				if err != nil {
					r.Error(err)
				}
			case cm.EventEstablished:
				established <- event.Context.(*end)
			}
		}}, netip.IPv6Unspecified())
		client := r.tool("ucmatose -f ip -s %v -p %d -c %d", r.self, portOf(listener), connections)
		var ends []*end
		r.until("all are established", func() bool { return len(established) == connections })
		for range connections {
			e := <-established
			r.closeLater(e)
			ends = append(ends, e)
		}
		each(ends, func(e *end) { r.ok(e.send(r.ctx, toolMessage)) })
		each(ends, func(e *end) { r.payload(e) })
		for _, e := range ends {
			r.ok(e.Disconnect(r.ctx))
		}
		client.Expect("data transfers complete")
		client.Success()
	})
}

func TestLabUdaddy(t *testing.T) {
	r := labRig(t)

	r.run("client", func(r *rig) {
		server := r.tool("udaddy")
		labtest.Peer.AwaitListener(r, udaddyPort)
		e := r.attach(r.resolved(datagrams, at(r.peer, udaddyPort)), cm.QPConfig{})
		peer, err := e.Connect(r.ctx, cm.Params{})
		r.ok(err)
		to := r.dest(e, peer.AH, peer.QPN, peer.QKey)
		for range toolMessages {
			r.sendTo(e, to, toolMessage)
		}
		for range toolMessages {
			r.payload(e)
		}
		server.Expect("data transfers complete")
		server.Success()
	})

	r.run("server", func(r *rig) {
		listener := r.id(datagrams)
		r.ok(listener.Bind(at(labtest.Self.IPv6(), udaddyPort)))
		e := r.attach(listener, cm.QPConfig{})
		r.ok(listener.Listen(0))
		client := r.tool("udaddy -s %v", labtest.Self.IPv6())
		request, _ := r.request(e.ID)
		r.ok(request.Accept(r.ctx, cm.Params{}))
		r.ok(request.Close())
		for range toolMessages {
			r.sendTo(e, r.sender(e), toolMessage)
		}
		client.Expect("data transfers complete")
		client.Success()
	})
}

// Both of mckey's roles begin with a pause of three seconds, so they run together.
func TestLabMckey(t *testing.T) {
	r := labRig(t)
	inbound, outbound := netip.MustParseAddr("239.1.1.9"), netip.MustParseAddr("239.1.1.10")
	e := r.attach(r.bound(datagrams, r.self), cm.QPConfig{})
	r.join(e, inbound, cm.FullMember)
	to := r.join(e, outbound, cm.SendOnly)

	// The sender exits without waiting for its sends, so only the first of them leave.
	sender := r.tool("mckey -m %v -b %v -s -C 2000", inbound, r.peer)
	receiver := r.tool("mckey -m %v -b %v", outbound, r.peer)
	if got := r.payload(e); len(got) != len(toolMessage) {
		t.Errorf("received %d bytes", len(got))
	}
	sender.Success()

	receiver.Expect("receiving data transfers")
	for range toolMessages {
		r.sendTo(e, to, toolMessage)
	}
	receiver.Expect("data transfers complete")
	receiver.Success()
}

func TestLabNegotiationWithLibrdmacm(t *testing.T) {
	r := labRig(t)
	most := cm.Params{ResponderResources: cm.MaxResponderResources, InitiatorDepth: cm.MaxInitiatorDepth}
	check := func(r *rig, e *end, peer *proctest.Proc, ours depths) {
		r.Helper()
		r.hasDepths(e, ours)
		if got, want := peer.Line(), fmt.Sprint(ours.initiator, ours.responder); got != want {
			r.Errorf("librdmacm's queue pair has %s, want %s", got, want)
		}
	}

	r.run("client", func(r *rig) {
		peer := r.tool("negotiate server %v 0 255 255", r.peer)
		port, err := strconv.ParseUint(peer.Line(), 10, 16)
		r.ok(err)
		e := r.attach(r.resolved(cm.Config{}, at(r.peer, uint16(port))), cm.QPConfig{})
		_, err = e.Connect(r.ctx, depths{4, 16}.params())
		r.ok(err)
		check(r, e, peer, depths{4, 16})
	})

	r.run("server", func(r *rig) {
		listener := r.listener(cm.Config{}, r.self)
		peer := r.tool("negotiate client %v %d 8 255", r.self, portOf(listener))
		id, _ := r.request(listener)
		e := r.attach(id, cm.QPConfig{})
		r.ok(e.Accept(r.ctx, most))
		check(r, e, peer, depths{r.limits(id).responder, 8})
	})
}
