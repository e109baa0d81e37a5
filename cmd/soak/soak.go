//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"
)

const (
	// sampleCount is the number of times in a run that the processes are measured.
	sampleCount = 40
	// samplesPerLine is how many of those pass between lines of progress.
	samplesPerLine = 4
)

var errFinished = errors.New("the run is over")

func soak(ctx context.Context, o options, out io.Writer) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	n, err := newNode(o, stop)
	if err != nil {
		return err
	}
	defer n.close()
	o.Parent = n.address()
	steady, err := startPeer(o, stop, &n.drops)
	if err != nil {
		return err
	}
	defer steady.kill()

	var running sync.WaitGroup
	running.Go(func() { n.drive(ctx, steady.address, func() bool { return false }) })
	running.Go(func() {
		for ctx.Err() == nil {
			o.Seed++
			if err := n.outlive(ctx, o); err != nil {
				stop(err)
			}
		}
	})
	err = watch(ctx, n, steady.pid(), out)
	stop(errFinished)
	running.Wait()
	return err
}

// outlive starts a peer, and kills it in the middle of traffic.
func (n *node) outlive(ctx context.Context, o options) error {
	victim, err := startPeer(o, n.fail, &n.drops)
	if err != nil {
		return err
	}
	life, cancel := context.WithCancel(ctx)
	var driving sync.WaitGroup
	driving.Go(func() { n.drive(life, victim.address, victim.killed.Load) })
	select {
	case <-time.After(o.Kill):
	case <-ctx.Done():
	}
	victim.kill()
	n.kills.Add(1)
	cancel()
	driving.Wait()
	return nil
}

// watch measures this process and the steady peer for the length of the run.
func watch(ctx context.Context, n *node, steady int, out io.Writer) error {
	pids := []int{os.Getpid(), steady}
	histories := make([][]usage, len(pids))
	// The clock starts once there is something to measure.
	for ctx.Err() == nil && (n.completed.Load() == 0 || n.kills.Load() == 0) {
		time.Sleep(10 * time.Millisecond)
	}
	start := time.Now()
	drops, fruitless := int64(0), 0
	for i := 1; i <= sampleCount || drops < int64(n.Drops); i++ {
		select {
		case <-time.After(n.Duration / sampleCount):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if fruitless++; n.drops.Load() > drops {
			drops, fruitless = n.drops.Load(), 0
		} else if n.Drop && time.Duration(fruitless)*(n.Duration/sampleCount) > patience {
			return fmt.Errorf("no connection has had a lane to kill for %v", patience)
		}
		for p, pid := range pids {
			u, err := measure(pid)
			if err != nil {
				return errors.Join(context.Cause(ctx), err)
			}
			histories[p] = append(histories[p], u)
		}
		if i%samplesPerLine == 0 {
			fmt.Fprintf(out, "%8v  %d exchanges, %d abandoned, %d cut, %d kills, %d lanes dropped, %d MiB checked; here %v; peer %v\n",
				time.Since(start).Round(100*time.Millisecond), n.completed.Load(), n.abandoned.Load(), n.cut.Load(),
				n.kills.Load(), drops, n.checked.Load()>>20, histories[0][i-1], histories[1][i-1])
		}
	}
	return errors.Join(context.Cause(ctx), levelsOff("this process", histories[0]), levelsOff("the peer", histories[1]))
}
