//go:build linux

package verbs_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ringlane/ringlane/verbs"
)

func ExampleOpen() {
	defer simulateCard()() // so that the example runs on any host

	dev, err := verbs.Open("")
	if errors.Is(err, verbs.ErrNoDevice) {
		fmt.Println("carrying on without RDMA")
		return
	} else if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	fmt.Println(dev.Device().Name, "is driven by", dev.Provider())
	// Output: mlx5_0 is driven by mlx5
}

// This writes into the peer's memory and then sends a message to say so. The
// batch takes one doorbell, and only its last request asks for a completion.
func ExampleQP_PostSend() {
	local, peer, done := connectedPair() // each has a queue pair, a CQ and a region
	defer done()

	if _, err := peer.qp.PostRecv([]verbs.RecvWR{{SGL: []verbs.SGE{peer.mr.SGE(64, 16)}}}); err != nil {
		log.Fatal(err)
	}
	n := copy(local.mr.Bytes(), "payload")
	_, err := local.qp.PostSend([]verbs.SendWR{
		{Op: verbs.OpWrite, SGL: []verbs.SGE{local.mr.SGE(0, n)}, RemoteAddr: peer.mr.Addr(), RKey: peer.mr.RKey()},
		{Op: verbs.OpSend, Inline: []byte("ready"), Flags: verbs.Signaled},
	})
	if err != nil {
		log.Fatal(err)
	}

	var wcs [1]verbs.WC
	if _, err := peer.cq.Wait(context.Background(), wcs[:]); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s: %s\n", peer.mr.Bytes()[64:][:wcs[0].Len], peer.mr.Bytes()[:n])
	// Output: ready: payload
}

// A request that fails is reported by its completion, not by Wait's error.
func ExampleCQ_Wait() {
	local, peer, done := connectedPair()
	defer done()

	wrongKey := peer.mr.RKey() + 1
	write := verbs.SendWR{ID: 7, Op: verbs.OpWrite, Inline: []byte("x"), RemoteAddr: peer.mr.Addr(), RKey: wrongKey}
	if _, err := local.qp.PostSend([]verbs.SendWR{write}); err != nil {
		log.Fatal(err)
	}
	var wcs [16]verbs.WC
	n, err := local.cq.Wait(context.Background(), wcs[:])
	if err != nil {
		log.Fatal(err)
	}
	for _, wc := range wcs[:n] {
		fmt.Println("request", wc.ID, "ended with", wc.Status.Name())
	}
	// Output: request 7 ended with remote access error
}

// One goroutine can serve any number of completion queues through one channel.
func ExampleCompChannel_Wait() {
	defer simulateCard()()
	dev := must(verbs.Open(""))
	defer dev.Close()
	channel := must(dev.CreateCompChannel())
	defer channel.Close()

	e := newEnd(dev, verbs.CQConfig{Entries: 8, Channel: channel, UserData: "first connection"})
	defer e.close()
	e.connect(e)
	check(e.cq.Arm())
	must(e.qp.PostSend([]verbs.SendWR{{ID: 1, Op: verbs.OpWrite, Flags: verbs.Signaled}}))

	// A server repeats the rest in a loop.
	cq := must(channel.Wait(context.Background()))
	check(cq.Arm()) // before polling, or a completion could arrive unnoticed in between
	var wcs [16]verbs.WC
	for n := must(cq.Poll(wcs[:])); n > 0; n = must(cq.Poll(wcs[:])) {
		fmt.Println(cq.UserData(), "has", n, "completion")
	}
	// Output: first connection has 1 completion
}

// The target of a refused write has no completion for it, and learns of it by an event.
func ExampleContext_Subscribe() {
	local, peer, done := connectedPair()
	defer done()
	events := peer.pd.Context().Subscribe()
	defer events.Close()

	must(local.qp.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Inline: []byte("x"), RKey: peer.mr.RKey() + 1}}))
	e := must(events.Next(context.Background()))
	fmt.Println(e.Kind == verbs.EventQPAccessError, e.QP == peer.qp)
	// Output: true true
}

func ExampleStatus() {
	wc := verbs.WC{Status: verbs.RNRRetryExceeded}
	fmt.Println(wc.Err())
	fmt.Println(errors.Is(wc.Err(), verbs.RNRRetryExceeded))
	// Output:
	// receiver-not-ready retries exceeded (the peer has no receive posted)
	// true
}
