//go:build linux

package cm_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// A client connects a queue pair of its own and sends one message.
func ExampleID_Connect() {
	defer simulateServer("127.0.0.2:7471")() // so that the example runs on any host

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	channel := must(cm.Open())
	defer channel.Close()

	id := must(channel.NewID(cm.Config{}))
	check(id.Resolve(ctx, cm.Addr{}, cm.IP(netip.MustParseAddrPort("127.0.0.2:7471"))))

	device := must(id.Device())
	pd := must(device.AllocPD())
	defer pd.Close()
	cq := must(device.CreateCQ(verbs.CQConfig{Entries: 2, Waitable: true}))
	defer cq.Close()
	qp := must(pd.CreateQP(verbs.QPConfig{SendCQ: cq, Cap: verbs.QPCap{MaxInline: 64}}))
	defer qp.Close()
	check(id.AttachQP(qp, cm.QPConfig{}))

	reply, err := id.Connect(ctx, cm.Params{PrivateData: []byte("v1")})
	if rejection, ok := errors.AsType[*cm.RejectError](err); ok {
		log.Fatalf("%v: %q", rejection.Reason, rejection.PrivateData)
	}
	check(err)
	fmt.Printf("the server says %s\n", reply.PrivateData[:2])

	must(qp.PostSend([]verbs.SendWR{{Op: verbs.OpSend, Flags: verbs.Signaled, Inline: []byte("hello")}}))
	var done [1]verbs.WC
	must(cq.Wait(ctx, done[:]))
	check(done[0].Err())
	check(id.Disconnect(ctx))
	// Output: the server says ok
}

// A server needs no goroutine for each connection if a handler takes the events.
// Accepting waits for the card, so a server with many arrivals does that elsewhere.
func ExampleHandler() {
	defer simulateCard()() // so that the example runs on any host

	handle := func(event cm.Event) {
		fmt.Println(event.Type)
		if event.Type == cm.EventConnectRequest {
			qp, release := newQP(must(event.ID.Device()))
			event.ID.SetContext(release)
			check(event.ID.AttachQP(qp, cm.QPConfig{Access: verbs.RemoteRead}))
			// Receives are posted here.
			event.Err = event.ID.StartAccept(cm.Params{ResponderResources: cm.MaxResponderResources})
		}
		if event.Err != nil || event.Type == cm.EventDisconnected {
			event.ID.Close()
			if release, ok := event.ID.Context().(func()); ok {
				release()
			}
		}
	}

	channel := must(cm.Open())
	defer channel.Close()
	listener := must(channel.NewID(cm.Config{Handler: handle}))
	check(listener.Bind(cm.IP(netip.MustParseAddrPort("127.0.0.1:7471"))))
	check(listener.Listen(0))
	visit(listener.LocalAddr())
	// Output:
	// connect request
	// established
	// disconnected
}

// Sending to a multicast group takes no more than an address handle.
func ExampleID_Join() {
	defer simulateCard()() // so that the example runs on any host

	channel := must(cm.Open())
	defer channel.Close()
	id := must(channel.NewID(cm.Config{PortSpace: cm.PortSpaceUDP}))
	check(id.Bind(cm.IP(netip.MustParseAddrPort("127.0.0.1:0"))))

	group := must(id.Join(context.Background(), cm.IP(netip.MustParseAddrPort("239.1.1.1:0")), cm.SendOnly))
	pd := must(must(id.Device()).AllocPD())
	defer pd.Close()
	ah := must(pd.CreateAH(group.AH()))
	defer ah.Close()
	fmt.Println(ah.Dest(verbs.MulticastQPN, group.QKey()).QKey == cm.UDQKey)
	// Output: true
}

func ExampleIB() {
	addr := cm.IB(cm.IBAddr{
		GID:       netip.MustParseAddr("fe80::2:c903:0:1").As16(),
		PKey:      0xffff,
		ServiceID: cm.PortSpaceIB.ServiceID(7471),
	})
	fmt.Println(addr)
	// Output: [fe80::2:c903:0:1]:0x13f1d2f
}
