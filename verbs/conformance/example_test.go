//go:build linux

package conformance_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

func ExampleProbe() {
	defer simulateCard()() // so that the example runs on any host

	dev, err := verbs.Open("")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	found, err := conformance.Probe(context.Background(), dev)
	fmt.Printf("%+v, %v\n", found, err)
	// Output: {WriteImm:true MaxInline:256}, <nil>
}

func ExampleChecks() {
	defer simulateCard()() // so that the example runs on any host

	dev, err := verbs.Open("")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	for _, check := range conformance.Checks()[:3] {
		switch err := check.Run(context.Background(), dev); {
		case err == nil:
			fmt.Println("ok     ", check.Name)
		case errors.Is(err, errors.ErrUnsupported):
			fmt.Println("absent ", check.Name)
		default:
			fmt.Println("FAILED ", check.Name, err)
		}
	}
	// Output:
	// ok      queries
	// ok      self-test
	// ok      send
}
